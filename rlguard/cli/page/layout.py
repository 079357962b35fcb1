"""Fills the page's template. Only this module and those that it imports need the extra `html`."""

from collections.abc import Sequence
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

import jinja2

from rlguard._version import __version__
from rlguard.cli import _ending_text, _summary, _values
from rlguard.cli._job import Job, MergedFinding
from rlguard.cli._trainings import Course
from rlguard.cli.page import advice, charts, ranks, samples
from rlguard.output.log import printable
from rlguard.rules import curves

_MOST_COURSES = 4
_MOST_DIFFERENCES = 30


def render(job: Job, folder: Path) -> tuple[str, bool]:
    """Return the page, and whether it holds training text."""
    ordered = sorted(job.findings.items(), key=lambda each: (each[1].routine, each[1].first["time"]))
    numbers = {id(finding): number for number, (_, finding) in enumerate(ordered, 1)}
    courses, evidence, deepest = job.trainings.courses(), samples.by_finding(job, folder), advice.deepest(job)
    ending = [line.strip().removeprefix("rlguard: ") for line in _ending_text.lines(job.ending)] if job.ending else []
    differences = list(ranks.differences(job))
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("rlguard.cli.page", ""),
        autoescape=True,
        finalize=_visible,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["sentence"] = lambda text: text[:1].upper() + text[1:]
    page = environment.get_template("page.html").render(
        job=job,
        name=folder.resolve().name,
        ending=ending,
        verdict=_summary.verdict(job),
        deepest=deepest and _described(deepest, numbers[id(deepest)]),
        is_failure_unexplained=advice.is_failure_unexplained(job),
        checkpoint=advice.checkpoint(job, courses),
        courses=[
            _drawn(each, advice.findings_in(each, courses, job), numbers) for each in courses[::-1][:_MOST_COURSES]
        ],
        has_more_courses=len(courses) > _MOST_COURSES or job.trainings.left_out,
        findings=[
            _described(finding, numbers[id(finding)]) | {"samples": evidence.get(identity, ())}
            for identity, finding in ordered
        ],
        has_evidence=bool(evidence),
        reservations=list(_summary.reservations(job)),
        phases=ranks.time_by_phase(job),
        has_ranks=bool(ranks.peers(job)),
        differences=differences[:_MOST_DIFFERENCES],
        more_differences=max(len(differences) - _MOST_DIFFERENCES, 0),
        colours=charts.COLOURS,
        values=_values,
        made=f"rlguard {__version__} made this page at {datetime.now(timezone.utc):%Y-%m-%d %H:%M} UTC.",
    )
    return page, bool(evidence)


def _described(finding: MergedFinding, number: int) -> dict[str, Any]:
    return {"finding": finding, "number": number, "parts": advice.parts(finding), "extent": _summary.extent([finding])}


def _drawn(course: Course, findings: Sequence[MergedFinding], numbers: dict[int, int]) -> dict[str, Any]:
    marked = {numbers[id(each)]: each for each in findings if each.step is not None and not each.routine}
    steps = {number: marked[number].step or 0 for number in sorted(marked)}
    return {
        "course": course,
        "charts": list(charts.of(course, steps)),
        "findings": [(number, marked[number].rule, step) for number, step in steps.items()],
        "saves": charts.marked_steps(course, curves.SAVED),
        "skips": charts.marked_steps(course, curves.SKIPPED),
    }


def _visible(value: object) -> object:
    """Control characters would be lost, or turn the text around."""
    if type(value) is not str:
        return value
    return "\n".join("\t".join(map(printable, line.split("\t"))) for line in value.split("\n"))
