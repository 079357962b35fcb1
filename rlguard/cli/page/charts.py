"""Draws each curve on the same axis of steps. A picture holds only numbers, so no text of a record gets into one."""

import base64
import io
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullFormatter

from rlguard.cli._trainings import Course, Point
from rlguard.rules import curves

_ORDER = (
    *(curves.LENGTH, curves.AT_LIMIT, curves.ENTROPY, curves.LOSS, curves.GRADIENT, curves.RATE, curves.GAP),
    *(curves.STEP_TIME, curves.HOST_MEMORY, curves.GPU_MEMORY),
)
_UNITS = {
    curves.LENGTH: ("tokens", 1),
    curves.GAP: ("nats", 1),
    curves.STEP_TIME: ("seconds", 1),
    curves.HOST_MEMORY: ("GiB", 2**30),
    curves.GPU_MEMORY: ("GiB", 2**30),
}
_WIDE, _NARROW, _HEIGHT = 900, 340, 130
_LEFT, _RIGHT, _BOTTOM, _TOP = 58, 22, 22, 16
"""All sizes are in the pixels of a page. The margins are fixed, so that the steps of all pictures line up."""
_COLUMNS = 500
_MOST_CHARTS = 40
_STYLE: Any = {"svg.fonttype": "none", "svg.hashsalt": "rlguard", "font.size": 11, "font.family": "sans-serif"}
COLOURS = {"line": "#1f5fa8", "undone": "#b4bac2", "finding": "#c22f2f", "saved": "#25813f", "skipped": "#d97a00"}
COLOURS["resumed"] = "#7a4bb5"


class Chart(NamedTuple):
    title: str
    wide: str
    narrow: str
    """Both are data URLs."""


def of(course: Course, findings: Mapping[int, int]) -> Iterator[Chart]:
    """`findings` has the step of each, by its number on the page."""
    drawn = {*course.curves, *course.undone}
    rewards = curves.rewards_among(drawn)
    for name in [*rewards[:_MOST_CHARTS], *(name for name in _ORDER if name in drawn)]:
        unit, scale = _UNITS.get(name, ("", 1))
        with matplotlib.rc_context(matplotlib.rcParamsDefault), matplotlib.rc_context(_STYLE):
            figure = Figure()
            axes = figure.subplots()
            _draw(axes, course, name, scale)
            _mark(axes, course, findings)
            title = name.replace(curves.PART, "reward: ", 1) + (f" ({unit})" if unit else "")
            yield Chart(title, _picture(figure, axes, _WIDE), _picture(figure, axes, _NARROW))


def _draw(axes: Axes, course: Course, name: str, scale: int) -> None:
    first, last = course.steps
    stretches = [(each, "undone") for each in course.undone.get(name, ())] + [(course.curves.get(name, []), "line")]
    for points, kind in stretches:
        columns = list(_merged(points, max((last - first) // _COLUMNS, 1)))
        steps = [(each.first + each.last) / 2 for each in columns]
        means = [each.mean / scale for each in columns]
        axes.plot(steps, means, color=COLOURS[kind], linewidth=1.3, marker="." if len(columns) < 30 else "")
        if spread := [(step, each) for step, each in zip(steps, columns, strict=True) if each.least < each.most]:
            # A stroke for each column, as the outline of a band would hide a spike of one step.
            xs = [step for step, _ in spread for _ in range(3)]
            ys = [value / scale for _, each in spread for value in (each.least, each.most, float("nan"))]
            axes.plot(xs, ys, color=COLOURS[kind], linewidth=1.5, alpha=0.3)
    every = [point for points, _ in stretches for point in points]
    least, most = min(each.least for each in every), max(each.most for each in every)
    if name in (curves.GRADIENT, curves.STEP_TIME, curves.GAP) and 1e-30 < least < most / 100:
        axes.set_yscale("log")
        axes.yaxis.set_minor_formatter(NullFormatter())
    else:
        axes.yaxis.set_major_locator(MaxNLocator(3))
        if name in _UNITS and most > 0:
            axes.set_ylim(0, 1.1 * most / scale)
    margin = max((last - first) / 100, 0.5)
    axes.set_xlim(first - margin, last + 1 + margin if last == first else last + margin)
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:.4g}"))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.0f}"))
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[["left", "bottom"]].set_color("#9aa1a9")
    axes.tick_params(color="#9aa1a9", labelcolor="#4a5159")
    axes.grid(axis="y", color="#eceef1")


def _merged(points: Sequence[Point], width: int) -> Iterator[Point]:
    for _, group in itertools.groupby(points, lambda point: point.first // width):
        each = list(group)
        mean = sum(point.mean for point in each) / len(each)
        yield Point(each[0].first, each[-1].last, mean, min(p.least for p in each), max(p.most for p in each))


def marked_steps(course: Course, curve: str) -> list[int]:
    """Of the saves or skips within one point, the first and the last are known."""
    stretches = [course.curves.get(curve, []), *course.undone.get(curve, ())]
    return sorted({int(step) for points in stretches for point in points for step in (point.least, point.most)})


def _mark(axes: Axes, course: Course, findings: Mapping[int, int]) -> None:
    first, last = course.steps
    width, across = max((last - first) // _COLUMNS, 1), axes.get_xaxis_transform()
    for curve, marker, height in ((curves.SAVED, "^", 0.0), (curves.SKIPPED, "x", 0.1)):
        steps = list({step // width: step for step in marked_steps(course, curve)}.values())
        axes.plot(steps, [height] * len(steps), marker, color=COLOURS[curve], transform=across, clip_on=False, ms=6)
    for step in course.resumes:
        axes.axvline(step, color=COLOURS["resumed"], linewidth=1.2, linestyle="--")
    close: dict[int, list[int]] = {}
    for number, step in findings.items():
        if first <= step <= last + 1:
            close.setdefault((step - first) * 12 // (last + 1 - first), []).append(number)
    for step in {findings[number] // width: findings[number] for each in close.values() for number in each}.values():
        axes.axvline(min(step, last), color=COLOURS["finding"], linewidth=1)
    for numbers in close.values():
        label = ",".join(map(str, numbers[:2])) + "+" * (len(numbers) > 2)
        axes.text(min(findings[numbers[0]], last), 1.03, label, color=COLOURS["finding"], transform=across, ha="center")


def _picture(figure: Figure, axes: Axes, width: int) -> str:
    figure.set_size_inches(width / 72, _HEIGHT / 72)
    figure.subplots_adjust(_LEFT / width, _BOTTOM / _HEIGHT, 1 - _RIGHT / width, 1 - _TOP / _HEIGHT)
    axes.xaxis.set_major_locator(MaxNLocator(width // 100, integer=True, steps=[1, 2, 5, 10]))
    picture = io.BytesIO()
    figure.savefig(picture, format="svg", metadata={"Date": None, "Creator": None})
    return "data:image/svg+xml;base64," + base64.b64encode(picture.getvalue()).decode()
