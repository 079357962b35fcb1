"""Keeps this process's findings. Repeats are counted, so memory stays bounded."""

import dataclasses
import hashlib
import os
from collections.abc import Callable, Mapping
from typing import Any

from rlguard.output import record
from rlguard.rules.base import Fault

LIMIT = 200
"""Past this many, new findings are told apart by rule, place and action alone."""

Describe = Callable[[], tuple[str, dict[str, Any]]]
"""Gives the message and the details, which a repeat does not need."""


@dataclasses.dataclass(frozen=True)
class Finding:
    rule: str
    action: str
    """warn, fix or raise."""
    message: str
    details: Mapping[str, Any]
    count: int


class _Entry:
    def __init__(self, identity: str, finding: Finding, routine: bool, at_step: int | None) -> None:
        self.identity, self.at_step = identity, at_step
        self.finding = finding
        self.routine = routine
        self.tally = record.Tally(self._record, growth=1.05)
        self._recorded_in: str | None = None

    def _record(self, count: int) -> None:
        if self._recorded_in == record.current_file():
            record.write("count", id=self.identity, count=count)
        else:
            fields = dataclasses.asdict(self.finding) | {"count": count}
            record.write("finding", id=self.identity, routine=self.routine, at_step=self.at_step, **fields)
            self._recorded_in = record.current_file()


_entries: dict[tuple[str, str, str, bool, str], _Entry] = {}


def enter(
    fault: Fault, place: str, action: str, routine: bool, describe: Describe, at_step: int | None = None
) -> tuple[str, bool]:
    """Count the fault. Returns its id, and whether it is new."""
    key = (fault.rule.name, place, action, routine, fault.identity)
    if known := _entries.get(key):
        known.tally.add(len(fault.samples) or 1)
        return known.identity, False
    if len(_entries) >= LIMIT:
        key = (*key[:-1], "overflow")
    new = key not in _entries
    if new:
        message, details = describe()
        # The same in every process, so that a report can merge the ranks.
        identity = hashlib.sha256(ascii(key).encode()).hexdigest()[:12]
        _entries.setdefault(
            key, _Entry(identity, Finding(fault.rule.name, action, message, details, 0), routine, at_step)
        )
    _entries[key].tally.add(len(fault.samples) or 1)
    return _entries[key].identity, new


def count_again(key: tuple[str, str, str, bool, str]) -> bool:
    """Count a finding once more, and return whether it was known."""
    if known := _entries.get(key):
        known.tally.add()
    return known is not None


def findings() -> list[Finding]:
    return [dataclasses.replace(entry.finding, count=entry.tally.count) for entry in list(_entries.values())]


def clear() -> None:
    for entry in list(_entries.values()):
        entry.tally.restart()
    _entries.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=clear)
