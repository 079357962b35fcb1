"""Counts each rule's findings over all the job's processes, for the framework's own metrics."""

import os
from collections import Counter
from typing import Any

from rlguard.core import signals
from rlguard.core.channel import Channel
from rlguard.core.run_state import Counts, RunState
from rlguard.output import log


class _Process:
    def __init__(self, forked: bool = False) -> None:
        self.name = os.urandom(8).hex()
        self.forked = forked
        """It would talk over its parent's connections, as a DataLoader's worker would."""
        self.counts = Counts()
        self.run: int | None = None
        self.rounds = 0


_own = _Process()
has_counted = False
"""It is False for as long as this process has had no finding that counts."""


def count(rule: str, times: int, alike: bool, run: RunState) -> None:
    """Count a finding. It is `alike` if every rank has this finding, so that it counts once."""
    global has_counted
    has_counted = True
    for counts in (run.counts, _own.counts):
        (counts.alike if alike else counts.apart)[rule] += times
    share(run.channel)


def follow(run: RunState) -> None:
    """Start from what is known of this trainer, and not of an earlier one, and count all that comes next."""
    if _own.run != run.number:
        _own.run, _own.counts = run.number, Counts(run.counts.alike.copy(), run.counts.apart.copy())
        _own.rounds += 1
        share(run.channel)


def has_own_counts() -> bool:
    return bool(_own.counts.alike or _own.counts.apart)


def metrics(channel: Channel) -> dict[str, int]:
    """Return the job's counts so far, under their names in a dashboard."""
    # Only rank 0 logs, and a thousand readers would crowd the store.
    notes = {} if channel.rank() else channel.read_all(_topic().partition("/")[0])
    alike: Counter[str] = Counter()
    apart: Counter[str] = Counter()
    for note in (notes | {_topic(): _note()}).values():
        alike |= Counter(note["alike"])
        apart += Counter(note["apart"])
    return {f"rlguard/{rule}": number for rule, number in sorted((alike + apart).items())}


def reset(forked: bool = False) -> None:
    global _own, has_counted
    _own, has_counted = _Process(forked), False


def share(channel: Channel) -> None:
    if _own.forked or not has_own_counts():
        return
    try:
        channel.post(_topic(), _note())
    except Exception as error:  # the finding, and a stop, matter more
        signals.pass_on(error)
        log.notice(f"this process's findings are missing from the metrics: {log.describe_bug(error)}")


def _note() -> dict[str, Any]:
    return {"alike": _own.counts.alike, "apart": _own.counts.apart}


def _topic() -> str:
    return f"counts {_own.rounds}/{_own.name}"


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: reset(forked=True))
