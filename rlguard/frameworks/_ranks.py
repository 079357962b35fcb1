"""The other ranks of a torch.distributed job.

They are reached through the job's key-value store. A collective would hang if one rank's guard had failed, or had
nothing to say. This way every wait has an end.
"""

import hashlib
import json
import os
import sys
import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from rlguard.runtime.host import Peers

_RANK_0_FIRST = 5.0
"""Seconds for which the others leave the word to rank 0, as launchers may show only its output."""


class TorchPeers(Peers):
    def __init__(self) -> None:
        self._asked: Counter[str] = Counter()

    def rank(self) -> int | None:
        job = _job()
        return job.get_rank() if job else None

    def size(self) -> int:
        job = _job()
        return int(job.get_world_size()) if job else 1

    def speaks(self, about: str) -> bool:
        if (job := _job()) is None:
            return True
        try:
            store, key = job.distributed_c10d._get_default_store(), self._key(f"said {about}")
            if job.get_rank():
                _wait(lambda: store.add(key, 0) > 0, _RANK_0_FIRST)
            return bool(store.add(key, 1) == 1)
        except Exception:  # twice is better than never
            return True

    def agree(self, on: str, patience: float) -> bool:
        if (job := _job()) is None:
            return os.environ.get("WORLD_SIZE", "1") == "1"  # or there are ranks that cannot be asked yet
        store, key = job.distributed_c10d._get_default_store(), self._key(on)
        store.add(key, 1)
        everyone = _wait(lambda: store.add(key, 0) >= job.get_world_size(), patience)
        # The first verdict stands, so a rank that comes too late cannot decide otherwise.
        return bool(store.compare_set(f"{key}/verdict", "", "yes" if everyone else "no") == b"yes")

    def add_up(self, about: str, numbers: Sequence[int], patience: float) -> tuple[list[int], bool]:
        if (job := _job()) is None:
            return list(numbers), True
        store, key = job.distributed_c10d._get_default_store(), self._key(about)
        for at, number in enumerate(numbers):
            store.add(f"{key}/{at}", number)
        store.add(key, 1)
        everyone = _wait(lambda: store.add(key, 0) >= job.get_world_size(), patience)
        sums = [store.add(f"{key}/{at}", 0) for at in range(len(numbers))]
        sums, everyone = json.loads(store.compare_set(f"{key}/verdict", "", json.dumps([sums, everyone])))
        return sums, everyone

    def share(self, topic: str, note: object) -> None:
        if job := _job():
            store, key = job.distributed_c10d._get_default_store(), _in_store(topic)
            store.set(f"{key}/{job.get_rank()}", json.dumps(note))
            if store.add(f"{key}/listed/{job.get_rank()}", 1) == 1:
                store.append(f"{key}/ranks", f"{job.get_rank()} ")
                store.add(key, 1)

    def shared(self, topic: str) -> list[Any]:
        if (job := _job()) is None or job.get_rank():  # only rank 0 logs, and a thousand would crowd the store
            return []
        store, key = job.distributed_c10d._get_default_store(), _in_store(topic)
        # `get` would wait for a key that is not there.
        ranks = store.get(f"{key}/ranks").decode().split() if store.add(key, 0) else ()
        return [json.loads(store.get(f"{key}/{rank}")) for rank in ranks]

    def _key(self, question: str) -> str:
        digest = hashlib.sha256(question.encode()).hexdigest()
        self._asked[digest] += 1
        return _in_store(f"{digest}/{self._asked[digest]}")


def _in_store(name: str) -> str:
    """torchrun keeps its store when it restarts the workers."""
    return f"rlguard/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}/{name}"


def _job() -> Any:
    job = sys.modules.get("torch.distributed")
    return job if job and job.is_available() and job.is_initialized() and job.get_world_size() > 1 else None


def _wait(done: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    pause = 0.001
    while not (finished := done()) and time.monotonic() < deadline:
        time.sleep(pause := min(pause * 2, 0.05))
    return finished
