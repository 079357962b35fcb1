"""Reaches the other ranks of a torch.distributed job.

They are reached through the job's key-value store. A collective would hang if one rank's guard had failed, or had
nothing to say. This way every wait has an end.
"""

import hashlib
import json
import os
import sys
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from rlguard.core import once, signals
from rlguard.core.channel import Channel
from rlguard.core.lifecycle import watchdog
from rlguard.output import log, record
from rlguard.rules.base import numbered

_RANK_0_FIRST = 5.0
"""Seconds for which the others leave the word to rank 0, as launchers may show only its output."""
_LATECOMERS = 5.0
"""Seconds after a rank has joined, by which the others should have: NCCL does not make them wait for each other."""


class _Attempt:
    """The keys of one attempt of a job, and the roll of its guarded ranks.

    torchrun keeps its store when it restarts the workers, and its count of restarts differs from node to node. So the
    ranks number the attempts themselves: one that finds its own name on the roll starts the next.
    """

    def __init__(self, job: Any) -> None:
        self._store = job.distributed_c10d._get_default_store()
        self._of_thread = threading.local()
        self.group = weakref.ref(job.group.WORLD)
        self.rank, self.size = job.get_rank(), job.get_world_size()
        self._counter = f"rlguard/{self.size}"
        self._number, self._everyone = "", False
        self._asked: Counter[str] = Counter()
        self._late_at = time.monotonic() + _LATECOMERS
        last = self.store.compare_set(self._counter, "", "0").decode()
        if self.store.add(f"{self._counter}/{last}/roll/{self.rank}", 0):
            self.store.compare_set(self._counter, last, str(int(last) + 1))
        self._catch_up()

    @property
    def store(self) -> Any:
        """A connection serves one thread at a time, and a stalled rank may be waiting on its own."""
        if threading.current_thread().name != watchdog.THREAD or not hasattr(self._store, "clone"):
            return self._store
        if not hasattr(self._of_thread, "store"):
            self._of_thread.store = self._store.clone()
        return self._of_thread.store

    def key(self, name: str) -> str:
        self._catch_up()
        return self._key(name)

    def question(self, text: str) -> str:
        """Return the key under which the ranks meet when each asks this for the same time."""
        digest = hashlib.sha256(text.encode()).hexdigest()
        self._asked[digest] += 1
        return self.key(f"{digest}/{self._asked[digest]}")

    def has(self, rank: int) -> bool:
        return self._everyone or bool(self.store.add(self.key(f"roll/{rank}"), 0))

    def has_everyone(self) -> bool:
        if not self._everyone:
            self._everyone = _wait(
                lambda: self.store.add(self.key("roll"), 0) >= self.size, self._late_at - time.monotonic()
            )
        return self._everyone

    def _catch_up(self) -> None:
        """A rank that died before it could join may come back first, and take the last attempt for this one."""
        if not self._everyone and (number := self.store.get(self._counter).decode()) != self._number:
            self._number = number
            self.store.add(self._key(f"roll/{self.rank}"), 1)
            self.store.add(self._key("roll"), 1)

    def _key(self, name: str) -> str:
        return f"{self._counter}/{self._number}/{name}"


class TorchChannel(Channel):
    _attempt: ClassVar[_Attempt | None] = None
    """All the channels of a process share it, as a rank must join only once."""

    def rank(self) -> int | None:
        job = _job()
        return job.get_rank() if job else None

    def size(self) -> int:
        job = _job()
        return int(job.get_world_size()) if job else 1

    def job(self) -> str:
        return os.environ.get("MASTER_PORT", "")

    def timeout(self) -> float | None:
        if (job := _job()) is None:
            return None
        seconds = []
        for group in list(job.distributed_c10d._world.pg_map):
            with signals.suppress(Exception):  # not every backend tells
                seconds += [group._get_backend(each).options._timeout.total_seconds() for each in group._device_types]
        return min(filter(None, seconds), default=None)

    def join(self) -> None:
        with signals.suppress(Exception):  # the guard that next needs the other ranks will report it
            self._joined()

    def is_first(self, about: str, rank_0_first: bool = True) -> bool:
        with signals.suppress(Exception):  # twice is better than never
            if attempt := self._joined():
                store, key = attempt.store, attempt.question(f"said {about}")
                if attempt.rank and rank_0_first and attempt.has(0):
                    _wait(lambda: store.add(key, 0) > 0, _RANK_0_FIRST)
                return bool(store.add(key, 1) == 1)
        return True

    def agree(self, on: str, patience: float) -> bool:
        if (attempt := self._joined()) is None:
            return os.environ.get("WORLD_SIZE", "1") == "1"  # or there are ranks that cannot be asked yet
        return _meet(attempt, on, (), patience)[1]

    def add_up(self, about: str, numbers: Sequence[int], patience: float) -> tuple[list[int], bool]:
        if (attempt := self._joined()) is None:
            return list(numbers), True
        answer = _meet(attempt, about, numbers, patience)
        if not attempt.has_everyone():
            self._name_absentees(attempt)
        return answer

    def post(self, topic: str, note: object) -> None:
        if (attempt := self._joined()) is None:
            return super().post(topic, note)
        store, listing = attempt.store, attempt.key(f"listing/{topic.rpartition('/')[0]}")
        store.set(attempt.key(f"note/{topic}"), json.dumps(note))
        if store.add(attempt.key(f"posted/{topic}"), 1) == 1:  # the store cannot list its keys
            store.append(listing, f"{topic}\n")
            store.add(f"{listing}/size", 1)

    def read(self, topic: str) -> Any:
        attempt = self._joined()
        # `get` would wait for a key that is not there.
        if attempt and attempt.store.add(attempt.key(f"posted/{topic}"), 0):
            return json.loads(attempt.store.get(attempt.key(f"note/{topic}")))
        return super().read(topic)

    def read_all(self, folder: str) -> dict[str, Any]:
        attempt, notes = self._joined(), super().read_all(folder)
        if attempt and attempt.store.add(attempt.key(f"listing/{folder}/size"), 0):
            topics = attempt.store.get(attempt.key(f"listing/{folder}")).decode().splitlines()
            notes |= {topic: json.loads(attempt.store.get(attempt.key(f"note/{topic}"))) for topic in topics}
        return notes

    def remove(self, topic: str) -> None:
        super().remove(topic)
        if self._joined():
            self.post(topic, None)

    def _joined(self) -> _Attempt | None:
        if (job := _job()) is None:
            return None
        if self._attempt is None or self._attempt.group() is not job.group.WORLD:
            if threading.current_thread().name == watchdog.THREAD:  # or the rank might join twice
                return None
            TorchChannel._attempt = _Attempt(job)
        return self._attempt

    def _name_absentees(self, attempt: _Attempt) -> None:
        """The ranks have taken a step together by now, so one that is not on the roll is not merely late."""
        if not (once.IN_THIS_PROCESS.is_new("absentees") and self.is_first("absentees", rank_0_first=False)):
            return
        if absent := numbered("rank", [rank for rank in range(attempt.size) if not attempt.has(rank)]):
            record.failure(absent, "rlguard is not switched on there")
            log.notice(
                f"rlguard is not switched on in {absent}, so no rank drops a row or skips a step. "
                "Set RLGUARD on every node."
            )


CHANNEL = TorchChannel()


def _meet(attempt: _Attempt, question: str, numbers: Sequence[int], patience: float) -> tuple[list[int], bool]:
    """Return the sums of the ranks' numbers, and whether all ranks came."""
    all_guarded = attempt.has_everyone()
    store, key = attempt.store, attempt.question(question)
    for at, number in enumerate(numbers):
        store.add(f"{key}/{at}", number)
    if all_guarded:
        store.add(key, 1)
    decided = f"{key}/decided"
    _wait(lambda: store.add(key, 0) >= attempt.size or store.add(decided, 0), patience if all_guarded else 0)
    everyone = store.add(key, 0) >= attempt.size
    sums = [store.add(f"{key}/{at}", 0) for at in range(len(numbers))]
    # The first verdict stands, so a rank that comes too late cannot decide otherwise.
    sums, everyone = json.loads(store.compare_set(f"{key}/verdict", "", json.dumps([sums, everyone])))
    if not everyone:
        store.add(decided, 1)
    return sums, everyone


def _job() -> Any:
    job = sys.modules.get("torch.distributed")
    return job if job and job.is_available() and job.is_initialized() and job.get_world_size() > 1 else None


def _wait(done: Callable[[], object], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    pause = 0.001
    while not (finished := done()) and time.monotonic() < deadline:
        time.sleep(pause := min(pause * 2, 0.05))
    return bool(finished)
