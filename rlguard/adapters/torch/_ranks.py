"""The other ranks of a torch.distributed job.

They are reached through the job's key-value store. A collective would hang if one rank's guard had failed, or had
nothing to say. This way every wait has an end.
"""

import hashlib
import json
import os
import sys
import time
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from rlguard.core import signals
from rlguard.core.host import Peers
from rlguard.output import log, record
from rlguard.patch.call import Call
from rlguard.patch.guard import RUN, Guard, HookBody, guard
from rlguard.patch.targets import Target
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
        self.store = job.distributed_c10d._get_default_store()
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


class TorchPeers(Peers):
    def __init__(self) -> None:
        self._attempt: _Attempt | None = None
        self._has_named_absentees = False

    def rank(self) -> int | None:
        job = _job()
        return job.get_rank() if job else None

    def size(self) -> int:
        job = _job()
        return int(job.get_world_size()) if job else 1

    def join(self) -> None:
        with signals.suppress(Exception):  # the guard that next needs the other ranks will report it
            self._joined()

    def speaks(self, about: str, rank_0_first: bool = True) -> bool:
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

    def share(self, topic: str, note: object) -> None:
        if attempt := self._joined():
            store, key = attempt.store, attempt.key(topic)
            store.set(f"{key}/{attempt.rank}", json.dumps(note))
            if store.add(f"{key}/listed/{attempt.rank}", 1) == 1:
                store.append(f"{key}/ranks", f"{attempt.rank} ")
                store.add(key, 1)

    def shared(self, topic: str) -> list[Any]:
        attempt = self._joined()
        if attempt is None or attempt.rank:  # only rank 0 logs, and a thousand would crowd the store
            return []
        store, key = attempt.store, attempt.key(topic)
        # `get` would wait for a key that is not there.
        ranks = store.get(f"{key}/ranks").decode().split() if store.add(key, 0) else ()
        return [json.loads(store.get(f"{key}/{rank}")) for rank in ranks]

    def _joined(self) -> _Attempt | None:
        if (job := _job()) is None:
            return None
        if self._attempt is None or self._attempt.group() is not job.group.WORLD:
            self._attempt = _Attempt(job)
        return self._attempt

    def _name_absentees(self, attempt: _Attempt) -> None:
        """The ranks have taken a step together by now, so one that is not on the roll is not merely late."""
        if self._has_named_absentees:
            return
        self._has_named_absentees = True
        if not self.speaks("absentees", rank_0_first=False):
            return
        if absent := numbered("rank", [rank for rank in range(attempt.size) if not attempt.has(rank)]):
            reason = "rlguard is not switched on there"
            record.write("guard", id=absent, target=absent, rules=[], state="failed", reason=reason, calls=0)
            log.notice(
                f"rlguard is not switched on in {absent}, so no rank drops a row or skips a step. "
                "Set RLGUARD on every node."
            )


PEERS = TorchPeers()
"""The frameworks of one process share it, as a rank must join only once."""


def roll_call(framework: str) -> Guard:
    """Return a guard that puts this rank on the roll as soon as the job has a store."""

    @guard(Target("torch.distributed.distributed_c10d:init_process_group", None, framework))
    def process_group(call: Call) -> HookBody:
        yield RUN
        call.peers.join()

    return process_group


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
