"""Gives what a job's records add up to, as text and as JSON."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from rlguard.cli import _ending_text, _values
from rlguard.cli._job import MOST, Job, MergedFinding
from rlguard.output.log import printable
from rlguard.rules.base import counted, listing


def as_json(job: Job) -> dict[str, Any]:
    return {
        "verdict": job.verdict,
        "ending": _ending_text.as_json(job.ending) if job.ending else None,
        "processes": job.processes,
        "guarded_processes": job.guarded_processes,
        "rules": [
            {
                "rule": rule,
                **_totals(findings),
                "findings": [
                    {"action": each.action, **_totals([each]), "explained_by": each.explained_by} for each in findings
                ],
                "evidence": _evidence(job, rule),
            }
            for rule, findings in _by_rule(job).items()
        ],
        "values": _values.as_json(courses[-1]) if (courses := job.trainings.courses()) else {},
        "calls": dict(sorted(job.calls.items())),
        "watched": job.coverage.watched(),
        "unwatched": [each._asdict() for each in job.coverage.unwatched()],
        "own_rules": job.coverage.own_rules(),
        "verified": job.verified,
        "failed_guards": dict(sorted(job.failures.items())),
        "unwatched_trainers": job.coverage.by_trainer(),
        "gaps": sorted(job.gaps),
        "skipped": job.skipped + ([f"lines in {job.more_skipped} more files"] if job.more_skipped else []),
        "folded": job.folded,
    }


def as_text(job: Job, messages: bool) -> str:
    return "\n".join(map(printable, lines(job, messages)))


def lines(job: Job, messages: bool) -> Iterator[str]:
    if job.ending:
        yield from _ending_text.lines(job.ending)
    yield f"rlguard: {verdict(job)}"
    if watched := job.coverage.watched():
        yield f"  watched: {', '.join(watched)}"
    if own_rules := job.coverage.own_rules():
        yield f"  own rules: {', '.join(own_rules)}"
    yield from (f"  verified: {line}" for line in job.verified)
    if messages and (courses := job.trainings.courses()) and (table := list(_values.lines(courses[-1]))):
        yield from ("", *table)
    for rule, findings in _by_rule(job).items():
        is_routine = all(each.routine for each in findings)
        actions = "routine" if is_routine else "/".join(sorted({each.action for each in findings}))
        if messages:
            yield ""
        yield f"{'' if messages else '  '}{rule} ({actions}): {extent(findings)}"
        # Nothing else has shown these.
        yield from (f"    {each.headline}" for each in findings if each.routine and not messages)
        for each in _evidence(job, rule):
            size = counted(each["rows"], "row") + ("; it is full" if each["full"] else "")
            yield f"{'  ' if messages else '    '}evidence: {each['file']} ({size})"
        for finding in findings if messages else ():
            first = finding.first
            yield f"  first at {first['time']} on {first['host']}, pid {first['pid']}:"
            yield from (f"    {line}" for line in first["message"].split("\n"))
    yield from (f"  {line}" for line in reservations(job))


def verdict(job: Job) -> str:
    ran = f"guards ran in {job.guarded_processes} of {job.processes} processes"
    if job.calls.total():  # a hand-written loop has no guarded function
        ran += f", on {counted(job.calls.total(), 'call')}"
    lack = "some guards failed or could not attach" if job.failures else "not all of the run was watched"
    lack = "the record has a gap" if job.gaps else lack
    return {
        "unfinished": f"no findings, but the job has not finished; {ran}",
        "findings": f"found faults; {ran}",
        "clean": f"guarded and clean; {ran}",
        "partly-guarded": f"no findings, but {lack}; {ran}",
        "no-guard-ran": "no guard ever ran, so nothing was checked; see `rlguard doctor`",
    }[job.verdict]


def extent(findings: list[MergedFinding]) -> str:
    """Say how many rows they are about, how often they were seen, and on which ranks."""
    totals = _totals(findings)
    facts = [counted(totals["rows"], "row")] if totals["rows"] else []
    facts.append(f"seen {counted(totals['count'], 'time')}")
    if ranks := totals["ranks"]:
        facts.append(f"{'rank' if len(ranks) == 1 else 'ranks'} {_spans(ranks)}")
    return ", ".join(facts)


def reservations(job: Job) -> Iterator[str]:
    """Give a line for each thing that was not watched, or could not be read."""
    yield from job.shortfalls()
    if job.gaps:
        yield f"gap: lines are missing from {listing(sorted(job.gaps))}, so findings may be too"
    yield from (f"skipped {note}" for note in job.skipped[:10])
    if len(job.skipped) > 10:
        yield f"skipped lines in {len(job.skipped) - 10 + job.more_skipped} more files"
    if job.folded:
        yield f"past {MOST} different findings, the rest were merged by rule and action"


def _evidence(job: Job, rule: str) -> list[dict[str, Any]]:
    return [{"file": path, **vars(job.evidence[name, path])} for name, path in sorted(job.evidence) if name == rule]


def _by_rule(job: Job) -> dict[str, list[MergedFinding]]:
    rules: dict[str, list[MergedFinding]] = {}
    for finding in sorted(job.findings.values(), key=lambda finding: finding.first["time"]):
        rules.setdefault(finding.rule, []).append(finding)
    return rules


def _totals(findings: list[MergedFinding]) -> dict[str, Any]:
    return {
        "rows": sum(finding.rows for finding in findings),
        "count": sum(finding.count for finding in findings),
        "ranks": sorted({rank for finding in findings for rank in finding.ranks}),
        "routine": all(finding.routine for finding in findings),
        "first": findings[0].first,
    }


def _spans(ranks: Iterable[int]) -> str:
    runs = [[rank for _, rank in run] for _, run in itertools.groupby(enumerate(ranks), lambda pair: pair[1] - pair[0])]
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
