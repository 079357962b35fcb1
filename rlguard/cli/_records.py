"""Reads a job's record files, one line at a time, and merges them."""

import functools
import json
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import IO, Any

from rlguard.cli import _ending
from rlguard.cli._coverage import ProcessCoverage
from rlguard.cli._job import MOST, Evidence, Job, MergedFinding
from rlguard.cli._lives import ProcessLife
from rlguard.core.errors import InputError
from rlguard.output import evidence, snapshot
from rlguard.output.record import FORMAT
from rlguard.output.record_file import GAP_SUFFIX

LONGEST_LINE = 4_000_000
"""Characters. A log folder may also hold somebody's dataset."""
_SUFFIXES = (".jsonl", GAP_SUFFIX, snapshot.SUFFIX)


def files_in(folder: str | os.PathLike[str]) -> Iterator[str]:
    """Give the record files in and below the folder. An unreadable folder comes as a file, so that it is reported.

    They are strings, as pathlib keeps every name that it has seen.
    """
    try:
        with os.scandir(folder) as entries:
            for entry in entries:
                is_evidence = os.path.basename(folder) == evidence.FOLDER and not entry.name.startswith("rlguard-")
                if entry.is_dir(follow_symlinks=False):
                    yield from files_in(entry.path)
                elif entry.name.lower().endswith(_SUFFIXES) and entry.is_file() and not is_evidence:
                    yield entry.path
    except OSError:
        yield os.fspath(folder)


def merge(paths: Iterable[str]) -> Job:
    job = Job()
    for path in paths:
        name = os.path.basename(path)
        is_ours = name.startswith("rlguard-")
        try:
            if name.endswith(snapshot.SUFFIX):
                if is_ours:
                    _read_position(path, job)
            elif not name.endswith(GAP_SUFFIX):
                _read(path, job)
            elif is_ours:
                job.note_gap(name.rsplit(".", 2)[0])
        except OSError as error:
            job.skip(f"{name}: {error.strerror}")
            if is_ours:
                job.note_gap(name)
    job.skipped.sort()
    job.ending = _ending.of(job.lives, job.stopping_rule, has_gaps=bool(job.gaps))
    return job


def _read_position(path: str, job: Job) -> None:
    """Its run may be writing it, or may have just ended and removed it."""
    for _ in range(3):
        try:
            return job.lives.add(snapshot.read(path), is_from_the_record=False)
        except FileNotFoundError:
            return None
        except (ValueError, KeyError, TypeError, RecursionError):
            continue
    return job.skip(f"{os.path.basename(path)}: torn")


def _read(path: str, job: Job) -> None:
    folder, name = os.path.split(path)
    processes: dict[object, _Process] = {}
    first_torn = torn = 0
    with open(path, encoding="utf-8-sig", errors="replace") as file:
        for number, line in enumerate(lines_of(file), 1):
            if not line.strip():
                continue
            try:
                event = json.loads(line)
                if not processes and isinstance(event, dict) and "event" not in event and "format" not in event:
                    job.skip(f"{name}: not an rlguard record")
                    return
                if event["format"] > FORMAT:
                    raise InputError(
                        f"{name} has record format {event['format']}, and this rlguard reads up to {FORMAT}; "
                        "upgrade rlguard"
                    )
                process = processes.get(event.get("pid")) or _Process(folder, job)
                process.take(event)
                processes.pop(event.get("pid"), None)
                processes[event.get("pid")] = process
            except (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError):
                first_torn, torn = first_torn or number, torn + 1
            if len(processes) > MOST:  # the one that has been silent for longest has ended
                processes.pop(next(iter(processes))).finish()
    if torn:
        job.skip(f"{name}: torn line {first_torn}" + (f" and {torn - 1} more" if torn > 1 else ""))
        if any(not process.is_old for process in processes.values()):
            job.note_gap(name)
    for process in processes.values():
        process.finish()


def lines_of(file: IO[str]) -> Iterator[str]:
    """Give the file's lines, and of one that is too long only the start."""
    starts_a_line = True
    for piece in iter(functools.partial(file.readline, LONGEST_LINE), ""):
        if starts_a_line:
            yield piece
        starts_a_line = piece.endswith("\n")


class _Process:
    """Counts are running totals, so the highest one stands."""

    def __init__(self, folder: str, job: Job) -> None:
        self.is_old = True
        """It was written by 0.1 or 0.2, and keeps the verdict that it had, whatever is torn or was not checked."""
        self._folder, self._job = folder, job
        self._findings: dict[str, MergedFinding] = {}
        self._calls: dict[str, tuple[str, int]] = {}
        self._failures: dict[str, str] = {}
        self._coverage = ProcessCoverage(job.coverage)
        self._verified: dict[int, dict[str, tuple[str, str]]] = {}
        self._rules_off: set[str] = set()
        self._has_checked = False
        self._life = ProcessLife(job.lives)

    def take(self, event: dict[str, Any]) -> None:
        kind = event["event"]
        self._life.take(event)
        if kind == "finding":
            details = event["details"]
            rows = int(details.get("affected", 0)) if "dataset_size" in details else 0
            rank = None if event["rank"] is None else int(event["rank"])
            first = {"time": str(event["time"]), "host": event["host"], "pid": event["pid"], "rank": rank}
            first["message"] = str(event["message"])
            finding = MergedFinding(str(event["rule"]), str(event["action"]), bool(event["routine"]), rows, first)
            finding.details, finding.step = details, _step_of(event)
            if str(event["id"]) not in self._findings and len(self._findings) >= MOST:
                self._job.add(oldest := next(iter(self._findings)), self._findings.pop(oldest))
            self._findings.setdefault(str(event["id"]), finding)
        if kind in ("finding", "count"):
            finding = self._findings[str(event["id"])]
            finding.count = max(finding.count, int(event["count"]))
        elif kind == "start":
            self.is_old = str(event.get("rlguard", "0.1.")).startswith(("0.1.", "0.2."))
            self._rules_off = {rule for rule, action in event.get("rules", {}).items() if action == "off"}
        elif kind in ("unwatched", "part", "checked"):
            self._has_checked |= kind == "checked"
            self.is_old &= "parts" not in event and "part" not in event  # its first line may be torn
            self._coverage.take(event)
        elif kind in ("begin", "curves"):
            self._job.trainings.take(event)
        elif kind == "verified":
            if int(event["run"]) not in self._verified and len(self._verified) >= MOST:
                self._add_verified([self._verified.pop(next(iter(self._verified)))])
            facts = self._verified.setdefault(int(event["run"]), {})
            facts[str(event["rule"])] = str(event["scope"]), str(event["text"])
        elif kind == "evidence":
            key = str(event["rule"]), os.path.join(self._folder, str(event["file"]))
            if key in self._job.evidence or len(self._job.evidence) < MOST:
                self._job.evidence[key] = Evidence(int(event["rows"]), bool(event["full"]))
        elif kind == "guard":
            if event["rules"] or event.get(
                "events"
            ):  # some hooks check nothing themselves, such as the one on ray.init
                calls = max(self._calls.get(event["id"], ("", 0))[1], int(event["calls"]))
                self._calls[event["id"]] = (str(event["target"]), calls)
                if calls:
                    rules = set(map(str, event["rules"])) - self._rules_off
                    self._coverage.guard_was_called(rules, earns_its_part=self.is_old)
            if event["state"] == "failed":
                self._failures[str(event["target"])] = str(event["reason"])
                if (parts := event.get("parts")) and len(self._job.parts_of_guards) < MOST:
                    self._job.parts_of_guards.setdefault(str(event["target"]), set()).update(map(str, parts))

    def finish(self) -> None:
        job = self._job
        is_guarded = self._has_checked or any(calls for _, calls in self._calls.values())
        job.processes += not self._life.is_the_launcher
        job.guarded_processes += is_guarded
        self._life.finish(is_guarded)
        job.failures.update(self._failures)
        self._coverage.finish()
        self._add_verified(self._verified.values())
        by_target: Counter[str] = Counter()
        for target, calls in self._calls.values():  # one target may have several guards
            by_target[target] = max(by_target[target], calls)
        job.calls.update(by_target)
        for identity, own in self._findings.items():
            job.add(identity, own)

    def _add_verified(self, runs: Iterable[dict[str, tuple[str, str]]]) -> None:
        lines = (line for facts in runs for line in _by_scope(facts.values()))
        self._job.verified = list(dict.fromkeys([*self._job.verified, *lines]))[:MOST]


def _step_of(finding: dict[str, Any]) -> int | None:
    steps = (finding["details"].get("step"), finding.get("at_step"))
    return next((step for step in steps if type(step) is int and abs(step) < 2**63), None)


def _by_scope(facts: Iterable[tuple[str, str]]) -> list[str]:
    texts: dict[str, list[str]] = {}
    for scope, text in facts:
        if text:
            texts.setdefault(scope, []).append(text)
    return ["; ".join(each) + (f" ({scope})" if scope else "") for scope, each in texts.items()]
