"""Runs the watchdog by hand on a clock that a test moves, beside a real thread that does the waiting."""

import json
import os
import queue
import threading
from collections import Counter
from types import SimpleNamespace
from typing import ClassVar

from rlguard.adapters.torch import _channel
from rlguard.core.lifecycle import position, watchdog

MINUTE, HOUR = 60, 3600


class Clock:
    def __init__(self, monkeypatch):
        self.now = 1000.0
        monkeypatch.setattr(position, "clock", lambda: self.now)
        monkeypatch.setattr(watchdog.Watchdog, "_work", lambda *_: None)
        monkeypatch.setattr(watchdog, "of_this_process", watchdog.Watchdog())

    def wait(self, seconds, each_tick=lambda: None):
        """Let the time pass, with the watchdog awake."""
        end = self.now + seconds
        while self.now < end:
            self.now = min(self.now + watchdog.of_this_process.tick_length(), end)
            each_tick()
            watchdog.of_this_process.tick()

    def passing(self, seconds):
        """Return a thread in which that time passes. The caller stalls by joining it."""
        thread = threading.Timer(0.05, self.wait, [seconds])
        thread.start()
        return thread


class Loop:
    """It runs a function in a thread of its own, up to one pause at a time. The watchdog sees that thread."""

    started: ClassVar[list] = []

    def __init__(self, body):
        self.started.append(self)
        self._is_released = False
        self._go, self._done = queue.SimpleQueue(), queue.SimpleQueue()
        self._thread = threading.Thread(target=lambda: (body(self.pause), self._done.put(None)), daemon=True)
        self._thread.start()
        self._done.get(timeout=20)

    def pause(self):
        self._done.put(None)
        if not self._is_released:
            self._go.get()

    def finish(self):
        self._is_released = True
        self._go.put(None)
        self._thread.join(20)

    def go_on(self):
        self._go.put(None)
        self._done.get(timeout=20)


class Store:
    """In the place of torch's key-value store. It counts the requests and the bytes."""

    def __init__(self):
        self._values, self.load = {}, Counter()

    def _count(self, value):
        self.load.update(requests=1, bytes=len(value))
        return value

    def get(self, key):
        return self._count(bytes(self._values[key]))

    def set(self, key, value):
        self._values[key] = self._count(value.encode())

    def append(self, key, value):
        self._values.setdefault(key, bytearray()).extend(self._count(value.encode()))

    def add(self, key, number):
        self._values[key] = self._count(b"%d" % (int(self._values.get(key, 0)) + number))
        return int(self._values[key])

    def compare_set(self, key, expected, value):
        if self._values.get(key, b"") == expected.encode():
            self._values[key] = value.encode()
        return self.get(key)


class Rank(_channel.TorchChannel):
    """rlguard's real channel for one of many ranks, which all live in this process."""

    def __init__(self, store, rank, size, timeout=None):
        super().__init__()
        self.rank, self.size, self.timeout = lambda: rank, lambda: size, lambda: timeout
        c10d, group = SimpleNamespace(_get_default_store=lambda: store), SimpleNamespace(WORLD=store)
        job = SimpleNamespace(distributed_c10d=c10d, group=group, get_rank=self.rank, get_world_size=self.size)
        self._own_attempt = _channel._Attempt(job)

    def _joined(self):
        return self._own_attempt


def write_ranks(folder, size, fields_of=lambda rank: {}):
    """Write the record of a job on other machines, whose ranks were all in step 7 when they were last seen."""
    os.makedirs(folder, exist_ok=True)
    for rank in range(size):
        whose = {"format": 1, "time": "2026-01-01T00:00:00.000+00:00", "host": f"node{rank // 8}", "pid": rank}
        whose["rank"] = rank
        run = {"id": f"r{rank}", "began": 1e9, "seen": 1e9 + 50, "moved": 1e9 + 49, "ranks": size, "is_training": True}
        run |= {"step": 7, "steps": 20, "phase": "updating", "checkpoint": "/saves/checkpoint-4", "checkpoint_step": 4}
        run |= fields_of(rank)
        lines = [{"event": "start", "rlguard": "0.3.0", "process": ""}, {"event": "begin"} | run | {"outcome": ""}]
        lines += [{"event": "end"} | run] if run.get("outcome") else []
        with open(f"{folder}/rlguard-{whose['host']}-{rank}-{run['id']}.jsonl", "w") as file:
            file.writelines(json.dumps(whose | line) + "\n" for line in lines)
