"""Reads a job's record files, one line at a time, and merges them."""

import json
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, get_args

from rlguard.rules.base import Part
from rlguard.rules.catalogue import RULES
from rlguard.runtime.errors import InputError
from rlguard.runtime.record import FORMAT


@dataclass
class MergedFinding:
    """One finding, as all the processes that had it saw it."""

    rule: str
    action: str
    routine: bool
    rows: int
    """The rows of a dataset that it is about. Every rank sees the same ones, so they are not added up."""
    first: dict[str, Any]
    count: int = 0
    processes: int = 0
    ranks: set[int] = field(default_factory=set)


@dataclass
class Job:
    processes: int = 0
    guarded_processes: int = 0
    findings: dict[str, MergedFinding] = field(default_factory=dict)
    calls: Counter[str] = field(default_factory=Counter)
    failures: dict[str, str] = field(default_factory=dict)
    unwatched: dict[str, str] = field(default_factory=dict)
    """Trainers that ran without all their guards, and why."""
    rules_checked: set[str] = field(default_factory=set)
    verified: list[str] = field(default_factory=list)
    """A line for each model or trainer. Ranks say the same, so it stands once."""
    skipped: list[str] = field(default_factory=list)

    @property
    def verdict(self) -> str:
        if any(not finding.routine for finding in self.findings.values()):
            return "findings"
        if self.unwatched or (self.failures and self.guarded_processes):
            return "partly-guarded"
        return "clean" if self.guarded_processes else "no-guard-ran"

    @property
    def watched(self) -> dict[str, list[str]]:
        """The parts of the run on which a guard was called, with the rules that were on there."""
        checked = [rule for rule in RULES.values() if rule.name in self.rules_checked]
        parts = {part: [rule.name for rule in checked if rule.part == part] for part in get_args(Part)}
        return {part: rules for part, rules in parts.items() if rules}


def files_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.suffix.lower() == ".jsonl" and path.is_file())


def merge(paths: Iterable[Path]) -> Job:
    job = Job()
    for path in paths:
        try:
            _read(path, job)
        except OSError as error:
            job.skipped.append(f"{path.name}: {error.strerror}")
    return job


def _read(path: Path, job: Job) -> None:
    process = _Process()
    torn = []
    with path.open(encoding="utf-8-sig", errors="replace") as lines:
        for number, line in enumerate(lines, 1):
            if not line.strip():
                continue
            try:
                event = json.loads(line)
                if not process.events and isinstance(event, dict) and "event" not in event and "format" not in event:
                    job.skipped.append(f"{path.name}: not an rlguard record")
                    return
                if event["format"] > FORMAT:
                    raise InputError(
                        f"{path.name} has record format {event['format']}, and this rlguard reads up to {FORMAT}; "
                        "upgrade rlguard"
                    )
                process.take(event)
            except (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError):
                torn.append(number)
    if torn:
        more = f" and {len(torn) - 1} more" if len(torn) > 1 else ""
        job.skipped.append(f"{path.name}: torn line {torn[0]}{more}")
    if process.events:
        process.add_to(job)


class _Process:
    """Counts are running totals, so the highest one stands."""

    def __init__(self) -> None:
        self.events = 0
        self._findings: dict[str, MergedFinding] = {}
        self._calls: dict[str, tuple[str, int]] = {}
        self._failures: dict[str, str] = {}
        self._unwatched: dict[str, str] = {}
        self._verified: dict[int, dict[str, tuple[str, str]]] = {}
        self._rules_off: set[str] = set()
        self._rules_checked: set[str] = set()

    def take(self, event: dict[str, Any]) -> None:
        kind = event["event"]
        if kind == "finding":
            details = event["details"]
            rows = int(details.get("affected", 0)) if "dataset_size" in details else 0
            rank = None if event["rank"] is None else int(event["rank"])
            first = {"time": str(event["time"]), "host": event["host"], "pid": event["pid"], "rank": rank}
            first["message"] = str(event["message"])
            finding = MergedFinding(str(event["rule"]), str(event["action"]), bool(event["routine"]), rows, first)
            self._findings.setdefault(str(event["id"]), finding)
        if kind in ("finding", "count"):
            finding = self._findings[event["id"]]
            finding.count = max(finding.count, int(event["count"]))
        elif kind == "start":
            self._rules_off = {rule for rule, action in event.get("rules", {}).items() if action == "off"}
        elif kind == "unwatched":
            self._unwatched[str(event["trainer"])] = str(event["reason"])
        elif kind == "verified":
            facts = self._verified.setdefault(int(event["run"]), {})
            facts[str(event["rule"])] = str(event["scope"]), str(event["text"])
        elif kind == "guard":
            if event["rules"]:  # some hooks check nothing themselves, such as the one on ray.init
                calls = max(self._calls.get(event["id"], ("", 0))[1], int(event["calls"]))
                self._calls[event["id"]] = (str(event["target"]), calls)
                if calls:
                    self._rules_checked.update(set(map(str, event["rules"])) - self._rules_off)
            if event["state"] == "failed":
                self._failures[str(event["target"])] = str(event["reason"])
        self.events += 1

    def add_to(self, job: Job) -> None:
        job.processes += 1
        job.guarded_processes += any(calls for _, calls in self._calls.values())
        job.failures.update(self._failures)
        job.unwatched.update(self._unwatched)
        job.rules_checked.update(self._rules_checked)
        lines = (line for facts in self._verified.values() for line in _by_scope(facts.values()))
        job.verified = list(dict.fromkeys([*job.verified, *lines]))
        by_target: Counter[str] = Counter()
        for target, calls in self._calls.values():  # one target may have several guards
            by_target[target] = max(by_target[target], calls)
        job.calls.update(by_target)
        for identity, own in self._findings.items():
            count, own.count = own.count, 0
            merged = job.findings.setdefault(identity, own)
            merged.count += count
            merged.processes += 1
            merged.ranks.update({own.first["rank"]} - {None})
            merged.first = min(merged.first, own.first, key=lambda first: first["time"])


def _by_scope(facts: Iterable[tuple[str, str]]) -> list[str]:
    texts: dict[str, list[str]] = {}
    for scope, text in facts:
        if text:
            texts.setdefault(scope, []).append(text)
    return ["; ".join(each) + f" ({scope})" * bool(scope) for scope, each in texts.items()]
