"""The counts that go into a framework's own metrics: for each rule, the findings of all the job's processes so far."""

import os
from collections import Counter
from typing import Any

from rlguard.core import signals
from rlguard.core.host import Host
from rlguard.core.runs import Counts, Run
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


def count(rule: str, times: int, alike: bool, run: Run, host: Host) -> None:
    """`alike` if every rank has this finding, so that it counts once."""
    for counts in (run.counts, _own.counts):
        (counts.alike if alike else counts.apart)[rule] += times
    share(host)


def follow(run: Run, host: Host) -> None:
    """For a process with several trainers: start from what is known of this one, and count all that comes next."""
    if _own.run != run.number:
        _own.run, _own.counts = run.number, Counts(run.counts.alike.copy(), run.counts.apart.copy())
        _own.rounds += 1
        share(host)


def has_own_counts() -> bool:
    return bool(_own.counts.alike or _own.counts.apart)


def metrics(host: Host) -> dict[str, int]:
    topic = f"counts/{_own.rounds}"
    notes = [*host.peers.shared(topic), *(host.board.under(topic) if host.board else ()), _note()]
    alike: Counter[str] = Counter()
    apart: Counter[str] = Counter()
    for note in {note["process"]: note for note in notes}.values():
        alike |= Counter(note["alike"])
        apart += Counter(note["apart"])
    return {f"rlguard/{rule}": number for rule, number in sorted((alike + apart).items())}


def reset(forked: bool = False) -> None:
    global _own
    _own = _Process(forked)


def share(host: Host) -> None:
    if _own.forked or not has_own_counts():
        return
    try:
        host.peers.share(f"counts/{_own.rounds}", _note())
        if host.board:
            host.board.put(f"counts/{_own.rounds}/{_own.name}", _note())
    except Exception as error:  # the finding, and a stop, matter more
        signals.pass_on(error)
        log.notice(f"this process's findings are missing from the metrics: {log.describe_bug(error)}")


def _note() -> dict[str, Any]:
    return {"process": _own.name, "alike": _own.counts.alike, "apart": _own.counts.apart}


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: reset(forked=True))
