"""All state that outlives a call. It belongs to one run, and goes when that run's trainer or dataset does."""

import itertools
import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any

from rlguard.events import RowCount
from rlguard.rules.base import EVAL_SET, Fault

_numbers = itertools.count()


class Census:
    """The training rows that findings were about."""

    def __init__(self) -> None:
        self._given = 0
        self._lost: Counter[str] = Counter()
        self._cut: set[int] = set()
        self._complete = True

    def add(self, fault: Fault) -> None:
        if not fault.fate or fault.dataset_size is None or fault.users_code or fault.where.startswith(EVAL_SET):
            return
        self._given = max(self._given, fault.dataset_size)
        self._complete &= fault.complete
        if fault.fate == "cut":
            self._cut.update(fault.rows)
        else:
            self._lost[fault.rule.name] += len(fault.rows)

    def count(self, size: int | None) -> RowCount:
        """`size` serves where no finding has seen the dataset."""
        return RowCount(self._given or size, dict(self._lost), len(self._cut), self._complete)


class Run:
    def __init__(self) -> None:
        self.number = next(_numbers)
        self.said: set[object] = set()
        """The findings that have been printed for this run."""
        self.lost: Counter[str] = Counter()
        """Dataset rows, by who removed them: "framework" or "rlguard"."""
        self.census = Census()
        self._memories: dict[object, Any] = {}

    def memory(self, key: object, make: Callable[[], Any]) -> Any:
        if key not in self._memories:
            self._memories.setdefault(key, make())
        return self._memories[key]


# By id, because hashing or comparing the user's object would run the user's code.
_runs: dict[int, Run] = {}


def of(owner: object) -> Run:
    """Calls that show no owner share one run."""
    key = id(owner)
    if key not in _runs:
        if owner is not None:
            try:
                weakref.finalize(owner, _runs.pop, key, None).atexit = False
            except TypeError:  # a list, say
                return of(None)
        _runs.setdefault(key, Run())
    return _runs[key]


def remembers(owner: object, guard: object, key: str) -> bool:
    run = _runs.get(id(owner))
    return run is not None and run.memory(guard, dict).get(key) is not None


def clear() -> None:
    _runs.clear()
