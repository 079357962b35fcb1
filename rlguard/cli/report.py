"""Merge a job's records: what was found, how often, and on which ranks."""

import argparse
import itertools
import json
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from rlguard.cli import _ending_text, _fail_on, _output, _records
from rlguard.cli._job import MOST, Job, MergedFinding
from rlguard.core.errors import InputError
from rlguard.output.log import printable
from rlguard.rules.base import counted, listing


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="the job's log folder")
    parser.add_argument("--json", action="store_true", help="print JSON")
    _fail_on.configure(parser)


def execute(options: argparse.Namespace) -> int:
    folder = options.folder
    if not folder.is_dir():
        raise InputError(f"{folder} " + ("is a file; give its folder" if folder.exists() else "does not exist"))
    job = _records.merge(_records.files_in(folder))
    if not job.processes and not job.ending:
        raise InputError(
            f"{folder} holds no records"
            + (f" that can be read ({job.skipped[0]})" if job.skipped else "")
            + ": the job ran without RLGUARD, or with another RLGUARD_LOG_DIR, or could not write there"
        )
    try:
        print(json.dumps(as_json(job), indent=2) if options.json else as_text(job, messages=True), flush=True)
    except BrokenPipeError:
        if not options.fail_on:
            raise
        _output.discard(sys.stdout)  # `report --fail-on any | head` must still give the verdict
    return _fail_on.exit_code(job, options.fail_on)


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
                "findings": [{"action": each.action, **_totals([each])} for each in findings],
                "evidence": _evidence(job, rule),
            }
            for rule, findings in _by_rule(job).items()
        ],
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
    ran = f"guards ran in {job.guarded_processes} of {job.processes} processes"
    if job.calls.total():  # a hand-written loop has no guarded function
        ran += f", on {counted(job.calls.total(), 'call')}"
    lack = "some guards failed or could not attach" if job.failures else "not all of the run was watched"
    lack = "the record has a gap" if job.gaps else lack
    if job.ending:
        yield from _ending_text.lines(job.ending)
    yield {
        "unfinished": f"rlguard: no findings, but the job has not finished; {ran}",
        "findings": f"rlguard: found faults; {ran}",
        "clean": f"rlguard: guarded and clean; {ran}",
        "partly-guarded": f"rlguard: no findings, but {lack}; {ran}",
        "no-guard-ran": "rlguard: no guard ever ran, so nothing was checked; see `rlguard doctor`",
    }[job.verdict]
    if watched := job.coverage.watched():
        yield f"  watched: {', '.join(watched)}"
    if own_rules := job.coverage.own_rules():
        yield f"  own rules: {', '.join(own_rules)}"
    yield from (f"  verified: {line}" for line in job.verified)
    for rule, findings in _by_rule(job).items():
        totals = _totals(findings)
        facts = [counted(totals["rows"], "row")] if totals["rows"] else []
        facts.append(f"seen {counted(totals['count'], 'time')}")
        if ranks := totals["ranks"]:
            facts.append(f"{'rank' if len(ranks) == 1 else 'ranks'} {_spans(ranks)}")
        actions = "routine" if totals["routine"] else "/".join(sorted({each.action for each in findings}))
        if messages:
            yield ""
        yield f"{'' if messages else '  '}{rule} ({actions}): {', '.join(facts)}"
        # Nothing else has shown these.
        yield from (f"    {_headline(each)}" for each in findings if each.routine and not messages)
        for each in _evidence(job, rule):
            size = counted(each["rows"], "row") + ("; it is full" if each["full"] else "")
            yield f"{'  ' if messages else '    '}evidence: {each['file']} ({size})"
        for finding in findings if messages else ():
            first = finding.first
            yield f"  first at {first['time']} on {first['host']}, pid {first['pid']}:"
            yield from (f"    {line}" for line in first["message"].split("\n"))
    yield from (f"  {line}" for line in job.shortfalls())
    if job.gaps:
        yield f"  gap: lines are missing from {listing(sorted(job.gaps))}, so findings may be too"
    yield from (f"  skipped {note}" for note in job.skipped[:10])
    if len(job.skipped) > 10:
        yield f"  skipped lines in {len(job.skipped) - 10 + job.more_skipped} more files"
    if job.folded:
        yield f"  past {MOST} different findings, the rest were merged by rule and action"


def _evidence(job: Job, rule: str) -> list[dict[str, Any]]:
    return [{"file": path, **vars(job.evidence[name, path])} for name, path in sorted(job.evidence) if name == rule]


def _headline(finding: MergedFinding) -> str:
    return str(finding.first["message"].partition("\n")[0].removeprefix(f"rlguard[{finding.rule}]: "))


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
