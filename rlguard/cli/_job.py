"""A Job is what the records of its processes add up to. Its size is bounded, however many there are."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from rlguard.cli._coverage import Coverage
from rlguard.cli._ending import Ending
from rlguard.cli._lives import Lives
from rlguard.cli._trainings import Trainings
from rlguard.core import causes

MOST = 1000
"""Different findings, and likewise lines of any other kind. A process writes a little over 200 at most."""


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
    ranks: set[int] = field(default_factory=set)
    details: dict[str, Any] = field(default_factory=dict)
    step: int | None = None
    """It belongs to the first occurrence, as the details do."""

    @property
    def headline(self) -> str:
        return str(self.first["message"].partition("\n")[0].removeprefix(f"rlguard[{self.rule}]: "))

    @property
    def explained_by(self) -> str | None:
        """The rule whose finding has given this one's cause."""
        return str(self.details[causes.KEY]) if causes.KEY in self.details else None


@dataclass
class Evidence:
    rows: int
    full: bool


@dataclass
class Job:
    processes: int = 0
    guarded_processes: int = 0
    findings: dict[str, MergedFinding] = field(default_factory=dict)
    folded: bool = False
    """There were more than MOST, so the later ones are told apart by rule and action alone."""
    calls: Counter[str] = field(default_factory=Counter)
    failures: dict[str, str] = field(default_factory=dict)
    parts_of_guards: dict[str, set[str]] = field(default_factory=dict)
    """For each of those failures, the parts of a run that the guard would have helped to watch."""
    coverage: Coverage = field(default_factory=Coverage)
    verified: list[str] = field(default_factory=list)
    """A line for each model or trainer. Ranks say the same, so it stands once."""
    evidence: dict[tuple[str, str], Evidence] = field(default_factory=dict)
    """By rule and path."""
    gaps: set[str] = field(default_factory=set)
    """The names of the record files that lack some of their lines."""
    skipped: list[str] = field(default_factory=list)
    more_skipped: int = 0
    lives: Lives = field(default_factory=Lives)
    trainings: Trainings = field(default_factory=Trainings)
    ending: Ending | None = None
    """None where the record does not tell, as those of 0.1 and 0.2 never do."""

    @property
    def is_unfinished(self) -> bool:
        return self.ending is not None and self.ending.kind != "finished"

    @property
    def stopping_rule(self) -> str:
        return next((each.rule for each in self.findings.values() if each.action == "raise"), "")

    @property
    def verdict(self) -> str:
        if any(not finding.routine for finding in self.findings.values()):
            return "findings"
        return "unfinished" if self.is_unfinished else self.verdict_on_coverage

    @property
    def verdict_on_coverage(self) -> str:
        if self.gaps or self.coverage.unwatched() or (self.failures and self.guarded_processes):
            return "partly-guarded"
        return "clean" if self.guarded_processes else "no-guard-ran"

    def shortfalls(self) -> list[str]:
        """Return a line for each part that was not watched, and for each guard that has failed."""
        lines = [
            f"partly guarded: {each.trainer}: {_after(each.parts, each.reason)}" for each in self.coverage.unwatched()
        ]
        for target, reason in self.failures.items():
            lines.append(f"not guarded: {target}: {_after(sorted(self.parts_of_guards.get(target, ())), reason)}")
        return lines

    def skip(self, note: str) -> None:
        if len(self.skipped) < MOST:
            self.skipped.append(note)
        else:
            self.more_skipped += 1

    def note_gap(self, name: str) -> None:
        if len(self.gaps) < MOST:
            self.gaps.add(name)

    def add(self, identity: str, own: MergedFinding) -> None:
        if identity not in self.findings and len(self.findings) >= MOST:
            identity, self.folded = f"{own.rule} {own.action} {own.routine}", True
        count, own.count = own.count, 0
        merged = self.findings.setdefault(identity, own)
        merged.count += count
        merged.ranks.update({own.first["rank"]} - {None})
        if own.first["time"] < merged.first["time"]:
            merged.first, merged.details, merged.step = own.first, own.details, own.step


def _after(parts: Sequence[str], reason: str) -> str:
    return f"{reason} (not watched: {', '.join(parts)})" if parts else reason
