"""All state that outlives a call. It belongs to one run, and goes when that run's trainer or dataset does."""

import itertools
import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any

_numbers = itertools.count()


class Run:
    def __init__(self) -> None:
        self.number = next(_numbers)
        self.said: set[object] = set()
        """The findings that have been printed for this run."""
        self.lost: Counter[str] = Counter()
        """Dataset rows, by who removed them: "framework" or "rlguard"."""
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


def clear() -> None:
    _runs.clear()
