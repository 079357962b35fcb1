"""Says where the time went, and which ranks differ from the others."""

import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rlguard.cli._job import Job
from rlguard.output.snapshot import Snapshot
from rlguard.rules import phases
from rlguard.rules.base import numbered

_MORE_TIME, _OF_THE_WHOLE, _MORE_MEMORY = 1.5, 0.05, 1.25


class Phase(NamedTuple):
    name: str
    duration: str
    share: float


def time_by_phase(job: Job) -> list[Phase]:
    """These are the first rank's."""
    timed = [run for run in (job.ending.runs if job.ending else ()) if run.is_training and run.time_by_phase]
    spent = min(timed, key=lambda run: (run.rank or 0, -run.began)).time_by_phase if timed else None
    if not (spent and (total := sum(spent.values()))):
        return []
    return [Phase(name or "other", phases.duration(seconds), seconds / total) for name, seconds in spent.items()]


def peers(job: Job) -> list[list[Snapshot]]:
    """Return each set of several ranks that do the same work."""
    roles: dict[str, dict[int, Snapshot]] = {}
    for run in sorted(job.ending.runs if job.ending else (), key=lambda run: run.began):
        if run.rank is not None and (run.is_training or run.role):
            roles.setdefault(run.role, {})[run.rank] = run
    return [[ranks[rank] for rank in sorted(ranks)] for ranks in roles.values() if len(ranks) > 1]


def differences(job: Job) -> Iterator[str]:
    groups = peers(job)
    for runs in groups:
        yield from _in_position(runs)
        yield from _in_time(runs)
        yield from _in_memory(runs)
    size = max(map(len, groups), default=0)
    for finding in job.findings.values():
        if 0 < len(finding.ranks) < size and finding.ranks != {0}:  # some checks run on the first rank alone
            yield f"{finding.rule} was found only on {numbered('rank', sorted(finding.ranks))}"


def _in_position(runs: Sequence[Snapshot]) -> Iterator[str]:
    """Live ranks may be read a step apart."""
    usual = statistics.median_high(run.step or 0 for run in runs)
    if behind := [run for run in runs if run.step is not None and run.step < usual - 1]:
        yield f"{_who(behind)} came only to step {max(run.step or 0 for run in behind)}, and the others to {usual}"
    if awaited := [run for run in runs if run.is_awaited]:
        yield f"the others were waiting for {_who(awaited)}"


def _in_time(runs: Sequence[Snapshot]) -> Iterator[str]:
    timed = [(run, run.time_by_phase) for run in runs if run.time_by_phase]
    whole = max((sum(spent.values()) for _, spent in timed), default=0.0)
    for phase in dict.fromkeys(phase for _, spent in timed for phase in spent):
        usual = statistics.median_low(spent.get(phase, 0.0) for _, spent in timed)
        least = max(_MORE_TIME * usual, usual + _OF_THE_WHOLE * whole)
        if slow := [(run, spent[phase]) for run, spent in timed if spent.get(phase, 0.0) > least]:
            longest = "up to " * (len(slow) > 1) + phases.duration(max(seconds for _, seconds in slow))
            who = _who([run for run, _ in slow])
            yield f"{who} spent {longest} {phases.during(phase)}, where the others spent {phases.duration(usual)}"


def _in_memory(runs: Sequence[Snapshot]) -> Iterator[str]:
    for kind, place in (("gpu_peak", "on the GPU"), ("host_peak", "on the host")):
        peaks = [(run, peak) for run in runs if (peak := getattr(run, kind))]
        usual = statistics.median_low([peak for _, peak in peaks] or [0])
        if large := [(run, peak) for run, peak in peaks if peak > _MORE_MEMORY * usual]:
            who, most = _who([run for run, _ in large]), phases.size(max(peak for _, peak in large))
            yield f"{who} needed up to {most} {place}, where the others needed {phases.size(usual)}"


def _who(runs: Sequence[Snapshot]) -> str:
    return numbered("rank", [run.rank or 0 for run in runs]) + (f" of the {runs[0].role}s" if runs[0].role else "")
