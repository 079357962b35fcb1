"""Gives the first, the best and the last value of a training's curves, as a table and as JSON."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from rlguard.cli._trainings import Course, Point
from rlguard.rules import curves

_FURTHER = (curves.LOSS, curves.LENGTH, curves.ENTROPY, curves.GRADIENT)


class Row(NamedTuple):
    curve: str
    first: float
    last: float
    best: float | None = None
    """Only a reward has one, and the loss of a training without rewards."""
    best_at: Point | None = None


def rows(course: Course) -> list[Row]:
    rewards = curves.rewards_among(course.curves)
    found = []
    for name in [*rewards, *(name for name in _FURTHER if name in course.curves)]:
        points = course.curves[name]
        row = Row(name, points[0].mean, points[-1].mean)
        if name in rewards:
            best = max(points, key=lambda point: point.most)
            row = row._replace(best=best.most, best_at=best)
        elif name == curves.LOSS and not rewards:
            best = min(points, key=lambda point: point.least)
            row = row._replace(best=best.least, best_at=best)
        found.append(row)
    return found


def lines(course: Course) -> Iterator[str]:
    table = [(row.curve, shown(row.first), shown(row.best), shown(row.last), remark(row)) for row in rows(course)]
    if table:
        first, last = course.steps
        table.insert(0, (f"steps {first} to {last}", "first", "best", "last", ""))
        width = max(len(cells[0]) for cells in table)
        for name, *numbers, note in table:
            yield f"  {name:<{width}}{''.join(f'{each:>11}' for each in numbers)}  {note}".rstrip()


def as_json(course: Course) -> dict[str, Any]:
    return {
        row.curve: {"first": row.first, "best": row.best, "last": row.last}
        | {"best_steps": list(row.best_at[:2]) if row.best_at else None}
        for row in rows(course)
    }


def shown(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:.0f}" if 1000 <= abs(value) < 1e7 else f"{value:.3g}"


def remark(row: Row) -> str:
    if not (best := row.best_at):
        return ""
    return f"best in step {best.first}" if best.first == best.last else f"best in steps {best.first} to {best.last}"
