"""Gathers the curves of a job's trainings from its records, and joins each resumed one to the one that it continues."""

import dataclasses
import math
from typing import Any, NamedTuple

from rlguard.rules import curves

MOST = 20
"""The curves of so many trainings are kept, the latest ones."""
_MOST_POINTS = 1_000_000
"""A training of a billion steps has less than half as many."""
_LARGEST = 1e100


class Point(NamedTuple):
    """What a curve was over some steps in a row."""

    first: int
    last: int
    mean: float
    least: float
    most: float


@dataclasses.dataclass
class Training:
    trainer: str
    began: float
    points: dict[str, dict[int, Point]] = dataclasses.field(default_factory=dict)
    """By curve and first step, as a line of the record may stand twice."""
    size: int = 0

    @property
    def first_step(self) -> int:
        """A save or an evaluation before the first step has the number of the step before."""
        steps = self.points.get(curves.STEP_TIME) or [step for each in self.points.values() for step in each]
        return min(steps)


@dataclasses.dataclass
class Course:
    """A training, together with those that have resumed it."""

    trainer: str
    began: float
    curves: dict[str, list[Point]] = dataclasses.field(default_factory=dict)
    undone: dict[str, list[list[Point]]] = dataclasses.field(default_factory=dict)
    """Each of these stretches came after the checkpoint from which a later training has resumed."""
    resumes: list[int] = dataclasses.field(default_factory=list)

    @property
    def steps(self) -> tuple[int, int]:
        stretches = [*self.curves.values(), *(each for undone in self.undone.values() for each in undone)]
        return min(each[0].first for each in stretches), max(each[-1].last for each in stretches)

    def extend(self, training: Training) -> None:
        if (start := training.first_step) > 1:
            self.resumes.append(start)
        for name, points in list(self.curves.items()):
            if later := [point for point in points if point.first >= start]:
                self.undone.setdefault(name, []).append(later)
                del points[-len(later) :]
            if not points:
                del self.curves[name]
        for name, by_step in training.points.items():
            self.curves.setdefault(name, []).extend(sorted(by_step.values()))


@dataclasses.dataclass
class Trainings:
    by_id: dict[str, Training] = dataclasses.field(default_factory=dict)
    left_out: int = 0

    def take(self, event: dict[str, Any]) -> None:
        if event["event"] == "curves":
            if training := self.by_id.get(event["run"]):
                _add(training, event["points"])
        elif event.get("is_training") and not event.get("rank"):
            self.by_id.setdefault(event["id"], Training(event.get("trainer", ""), event["began"]))
            if len(self.by_id) > MOST:
                oldest = min(self.by_id, key=lambda each: self.by_id[each].began)
                del self.by_id[oldest]
                self.left_out += 1

    def courses(self) -> list[Course]:
        """Return them in the order in which they began."""
        courses: list[Course] = []
        for training in sorted((each for each in self.by_id.values() if each.points), key=lambda each: each.began):
            if not (courses and training.first_step > 1):
                courses.append(Course(training.trainer, training.began))
            courses[-1].extend(training)
        return courses


def _add(training: Training, points: list[Any]) -> None:
    for first, last, columns in points:
        if type(first) is not int or type(last) is not int or not -(2**63) < first <= last < 2**63:
            raise ValueError("not a stretch of steps")
        for name, numbers in columns.items():
            mean, least, most = map(_bounded, numbers * 3 if len(numbers) == 1 else numbers)
            if training.size < _MOST_POINTS:
                by_step = training.points.setdefault(name, {})
                if known := by_step.get(first):  # a step's last values may come after its point was written
                    least, most = min(least, known.least), max(most, known.most)
                by_step[first] = Point(first, last, mean, least, most)
                training.size += 1


def _bounded(number: float) -> float:
    if math.isnan(number):
        raise ValueError("not a number")
    return max(-_LARGEST, min(float(number), _LARGEST))
