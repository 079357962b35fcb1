"""Works out what heads the page: the deepest cause, and the checkpoint to use."""

import re
import statistics
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from rlguard.cli import _ending_text
from rlguard.cli._job import Job, MergedFinding
from rlguard.cli._lives import seconds_of
from rlguard.cli._trainings import Course
from rlguard.rules import curves
from rlguard.rules.base import listing
from rlguard.rules.lifecycle import bad_checkpoint, out_of_memory, stalled
from rlguard.rules.rewards import collapse, falls

_LABELLED = re.compile(r"^  (\w+): +(.*)$", re.M)
_NOT_THE_MODELS = (stalled.RULE.name, out_of_memory.RULE.name, bad_checkpoint.RULE.name)
"""These say nothing about the weights in a complete checkpoint."""


class Checkpoint(NamedTuple):
    path: str
    remark: str


def parts(finding: MergedFinding) -> dict[str, str]:
    """Return the lines of its message by their labels, such as "cause" and "fix"."""
    return dict(_LABELLED.findall(finding.first["message"]))


def deepest(job: Job) -> MergedFinding | None:
    """What has ended the job comes first, then what has cost the model most, and then what explains most else."""
    findings = sorted((each for each in job.findings.values() if not each.routine), key=lambda each: each.first["time"])
    explained = Counter(each.explained_by for each in findings)

    def weight(finding: MergedFinding) -> tuple[bool, bool, int, bool]:
        is_a_fall = finding.rule == collapse.RULE.name
        return _has_ended_it(finding, job), is_a_fall, explained[finding.rule], finding.action != "fix"

    worst = max(findings, key=weight, default=None)
    return next((each for each in findings if worst and each.rule == worst.explained_by), worst)


def is_failure_unexplained(job: Job) -> bool:
    """A finding at the top of the page would otherwise be read as the cause of the job's end."""
    has_failed = job.ending is not None and job.ending.kind not in ("finished", "running")
    return has_failed and not any(_has_ended_it(each, job) for each in job.findings.values())


def _has_ended_it(finding: MergedFinding, job: Job) -> bool:
    if not (job.ending and job.is_unfinished):
        return finding.action == "raise"
    is_a_failure = finding.rule in (stalled.RULE.name, out_of_memory.RULE.name)
    return finding.action == "raise" or (is_a_failure and finding.step == job.ending.run.step)


def findings_in(course: Course, courses: Sequence[Course], job: Job) -> list[MergedFinding]:
    """Return those that were found from its start to that of the next."""
    end = min((each.began for each in courses if each.began > course.began), default=float("inf"))
    start = course.began - 0.001  # the record gives a finding's time in whole milliseconds
    return [each for each in job.findings.values() if start <= seconds_of(each.first["time"], default=0.0) < end]


def checkpoint(job: Job, courses: Sequence[Course]) -> Checkpoint:
    findings = findings_in(courses[-1], courses, job) if courses else []
    collapses = [each for each in findings if each.rule == collapse.RULE.name and not each.routine]
    if fall := next((each for each in collapses if not _has_recovered(each, courses[-1])), None):
        if path := fall.details.get("checkpoint"):
            return _as_it_is_now(str(path), "It is the last one from before the fall.")
        return Checkpoint("", "None from before the fall is known.")
    if not job.ending or job.ending.checkpoint is None:
        return Checkpoint("", "The record does not show this job's saves.")
    if not job.ending.checkpoint:
        return Checkpoint("", "This job has saved no complete one.")
    step = next((run.checkpoint_step for run in job.ending.runs if run.checkpoint == job.ending.checkpoint), None)
    remark = "It is the last complete one." + (" The reward has come back from its fall." if collapses else "")
    standing = [each for each in findings if each.action != "fix" and not each.routine and each not in collapses]
    earlier = {each.rule for each in standing if step is not None and (each.step or 0) <= step} - {*_NOT_THE_MODELS}
    if earlier:
        remark += f" It was saved after {listing(sorted(earlier))} had been found, and not repaired."
    return _as_it_is_now(job.ending.checkpoint, remark)


def _has_recovered(fall: MergedFinding, course: Course) -> bool:
    peak, low, began = (fall.details.get(key) for key in ("peak", "now", "began"))
    if not (isinstance(peak, float) and isinstance(low, float) and isinstance(began, int)):
        return False
    later = [point.mean for point in course.curves.get(curves.REWARD, ()) if point.first >= began][-falls.PATIENCE :]
    return bool(later) and statistics.median(later) >= peak - (peak - low) / 10


def _as_it_is_now(path: str, remark: str) -> Checkpoint:
    return Checkpoint(path, remark + (" But it is no longer there." if _ending_text.is_gone(path) else ""))
