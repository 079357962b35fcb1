"""Keeps a run's numbers by step: the latest in full for the rules, and all of them, thinned, in the record."""

import math
import operator
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any

from rlguard.output import record

_EXACT = 1024
"""So many steps have a point each. Each doubling of the run then adds half as many points, of twice the width."""
_RECENT = 2000
_MOST_CURVES = 40
_LONGEST_NAME = 80
_MOST_WAITING = 4096

Entry = tuple[int | None, Sequence[str], Sequence[Any]]


class _Point:
    """It holds what some steps in a row have measured. Their extremes are kept, so that no spike is averaged away."""

    def __init__(self, first: int, width: int) -> None:
        self.first, self.last, self.end = first, first, first + width - 1
        self.values: dict[str, list[float]] = {}

    def as_json(self) -> list[Any]:
        columns = {}
        for name, values in self.values.items():
            numbers = [sum(values) / len(values), min(values), max(values)]
            columns[name[:_LONGEST_NAME]] = [
                _rounded(each) for each in (numbers[:1] if numbers[1] == numbers[2] else numbers)
            ]
        return [self.first, self.last, columns]


class Curves:
    def __init__(self) -> None:
        self._waiting: deque[Entry] = deque(maxlen=4 * _MOST_WAITING)
        self.add_quickly: Callable[[Entry], None] = self._waiting.append
        """It takes a step, the names of some curves, and their values. All else waits for `take_stock`."""
        self.run = ""
        """The id under which the record has this training, or '' if another rank writes its curves."""
        self._recent: dict[str, deque[tuple[int, float]]] = {}
        self._open: _Point | None = None
        self._steps = self._latest = 0

    def add(self, step: int | None, values: Mapping[str, Any]) -> None:
        """Values that are not finite numbers are left out."""
        self._waiting.append((step, tuple(values), tuple(values.values())))
        if len(self._waiting) > _MOST_WAITING:
            self.take_stock()

    def recent(self, curve: str) -> Sequence[tuple[int, float]]:
        waiting = (
            (step, float(value))
            for step, names, values in list(self._waiting)
            for name, value in zip(names, values, strict=True)
            if name == curve and step is not None and _is_finite(value)
        )
        return [*self._recent.get(curve, ()), *waiting]

    def take_stock(self, *, ended: int | None = None, is_final: bool = False) -> None:
        """Work the waiting values in. A point is written once its last step has `ended`."""
        entries = [self._waiting.popleft() for _ in range(len(self._waiting))]
        numbered = [(self._latest if step is None else step, names, values) for step, names, values in entries]
        closed: list[_Point] = []
        for step, names, values in sorted(numbered, key=operator.itemgetter(0)):
            point, self._latest = self._open, step
            if point is None or step > point.end:
                closed += self._close()
                point = self._open = _Point(step, 1 << (self._steps // _EXACT).bit_length())
            point.last = max(point.last, step)
            self._note(point, step, names, values)
        if self._open and (is_final or (ended is not None and ended >= self._open.end)):
            closed += self._close()
        if closed and self.run:
            record.write("curves", run=self.run, points=[each.as_json() for each in closed])

    def _close(self) -> list[_Point]:
        """Return the open point, if there is one."""
        point, self._open = self._open, None
        if point is None:
            return []
        self._steps += point.last - point.first + 1
        return [point]

    def _note(self, point: _Point, step: int, names: Sequence[str], values: Sequence[Any]) -> None:
        for name, value in zip(names, values, strict=True):
            if _is_finite(value) and (name in self._recent or len(self._recent) < _MOST_CURVES):
                if name not in self._recent:
                    self._recent[name] = deque(maxlen=_RECENT)
                self._recent[name].append((step, float(value)))
                point.values.setdefault(name, []).append(float(value))


def _is_finite(value: Any) -> bool:
    return (type(value) is float or isinstance(value, Real)) and math.isfinite(value)


def _rounded(value: float) -> float:
    """A step's number and a count of bytes stay whole."""
    return int(value) if value.is_integer() and abs(value) < 1e15 else float(f"{value:.5g}")
