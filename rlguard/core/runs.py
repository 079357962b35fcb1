"""All state that outlives a call. It belongs to one run, and goes when that run's trainer or dataset does."""

import dataclasses
import itertools
import weakref
from collections import Counter
from collections.abc import Callable
from types import MappingProxyType
from typing import Any

from rlguard.events import RowCount
from rlguard.rules.base import EVAL_SET, Fault, Source

_numbers = itertools.count()


class Census:
    """The training rows that findings were about."""

    def __init__(self) -> None:
        self._given = 0
        self._lost: Counter[str] = Counter()
        self._idle: dict[int, str] = {}
        """The lost rows that the framework has kept, each with the first rule that has found it."""
        self._cut: set[int] = set()
        self._complete = True

    def add(self, fault: Fault) -> None:
        if fault.fate == "restored":
            self._idle = {row: rule for row, rule in self._idle.items() if rule != fault.rule.name}
        if not fault.fate or fault.dataset_size is None or fault.users_code or fault.where.startswith(EVAL_SET):
            return
        self._given = max(self._given, fault.dataset_size)
        self._complete &= fault.complete
        if fault.fate == "cut":
            self._cut.update(fault.rows)
        elif fault.rows_are_gone:
            self._lost[fault.rule.name] += len(fault.rows)
        else:
            self._idle = dict.fromkeys(fault.rows, fault.rule.name) | self._idle

    def count(self, size: int | None) -> RowCount:
        """`size` serves where no finding has seen the dataset."""
        lost = self._lost + Counter(self._idle.values())
        return RowCount(self._given or size, MappingProxyType(dict(lost)), len(self._cut), self._complete)


@dataclasses.dataclass
class Counts:
    """Of the findings that are not routine, by rule."""

    alike: Counter[str] = dataclasses.field(default_factory=Counter)
    """Those that every rank has."""
    apart: Counter[str] = dataclasses.field(default_factory=Counter)


class Run:
    def __init__(self) -> None:
        self.number = next(_numbers)
        self.name = ""
        self.said: set[object] = set()
        """The findings that have been printed for this run."""
        self.lost: Counter[str] = Counter()
        """Dataset rows, by who removed them: "framework" or "rlguard"."""
        self.census = Census()
        self.counts = Counts()
        self.sources: dict[str, Source] = {}
        """The datasets as the user gave them, by a fault's `where`. Only kept for the evidence."""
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


def name_of(owner: object) -> str:
    run, kind = of(owner), type(owner).__name__
    if not run.name:
        named: Counter[str] = of(None).memory("names", Counter)
        named[kind] += 1
        run.name = kind if named[kind] == 1 else f"{kind} {named[kind]}"
    return run.name


def remembers(owner: object, guard: object, key: str) -> bool:
    run = _runs.get(id(owner))
    return run is not None and guard in run._memories and run._memories[guard].get(key) is not None


def clear() -> None:
    _runs.clear()
