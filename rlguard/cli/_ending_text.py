"""Gives a job's ending as the first lines of a summary, and as JSON."""

import os
import time
from collections.abc import Iterator, Sequence
from datetime import datetime, timezone
from typing import Any

from rlguard.cli._ending import Ending
from rlguard.core.lifecycle import processes
from rlguard.output.snapshot import Snapshot
from rlguard.rules import phases
from rlguard.rules.base import counted, numbered

_SHOWN = 12
"""So many different places are listed for a live job."""


def lines(ending: Ending) -> Iterator[str]:
    yield f"rlguard: {_headline(ending)}"
    run = ending.run
    if ending.equally_first:
        ranks = sorted(each.rank or 0 for each in (run, *ending.equally_first))
        yield f"  {numbered('rank', ranks)} ended without notice, and nothing shows which was first"
    elif ending.worker:
        yield f"  first to fail: {_who([ending.worker])} on {ending.worker.host}{_failure_of_a_worker(ending.worker)}"
    elif run.is_secondary:
        yield "  that only follows from the end or the absence of another process, and the record does not show which"
    elif ending.kind not in ("finished", "running") and run.rank is not None and run.host:
        after = f"; {counted(ending.followers, 'other rank')} failed too" if ending.followers else ""
        how = "the others were waiting for" if run.is_awaited else "first to fail:"
        yield f"  {how} rank {run.rank} on {run.host}{after}"
    if ending.is_short_of_memory and ending.kind != "finished":
        yield "  the kernel killed a process of this machine for lack of memory while the job ran"
    yield from _places(ending.live)
    yield from (f"  {_who([each])} {_outcome(each)} {_moment(each)}".rstrip() for each in ending.failed[:_SHOWN])
    peaks = {"in one process": ending.host_peak, "on one GPU": ending.gpu_peak}
    if sizes := [f"{phases.size(size)} {place}" for place, size in peaks.items() if size]:
        yield f"  peak memory: {', '.join(sizes)}"
    if ending.checkpoint is not None:
        yield f"  last complete checkpoint: {_checkpoint(ending.checkpoint)}"
    if ending.earlier_failures:
        yield f"  before that, {counted(ending.earlier_failures, 'run')} in this record did not finish"


def as_json(ending: Ending) -> dict[str, Any]:
    run, first = ending.run, ending.worker or ending.run
    has_failed = ending.kind not in ("finished", "running")
    return {
        "kind": ending.kind,
        "text": _headline(ending),
        **_position(run),
        "rank": first.rank if has_failed and not (ending.equally_first or first.is_secondary) else None,
        "role": first.role or None,
        "rule": run.rule or None,
        "signal": first.signal or run.signal or None,
        "exit_code": ending.exit_code,
        "exception": first.exception or run.exception or None,
        "place": first.place or run.place or None,
        "peak_memory": {"host": ending.host_peak, "gpu": ending.gpu_peak},
        "checkpoint": ending.checkpoint or None,
        "earlier_failures": ending.earlier_failures,
        "ranks": [
            {"rank": each.rank, "role": each.role or None, "host": each.host, "pid": each.pid, **_position(each)}
            | {"seconds_since_it_moved": round(time.time() - each.moved, 1), "waits_at": each.waits_at or None}
            for each in sorted(ending.live, key=lambda each: (each.role, each.rank or 0))
        ],
    }


def _position(run: Snapshot) -> dict[str, Any]:
    return {"step": run.step, "steps": run.steps, "phase": run.phase or None, "last_seen": _last_seen(run)}


def _headline(ending: Ending) -> str:
    run, moment = ending.run, _moment(ending.run)
    if ending.kind == "finished":
        return f"the job finished after {phases.step_of(run.step, run.steps)}" if run.step else "the job finished"
    text = {
        "running": "is still running," if run.phase or run.step else "is still running",
        "vanished": "ended without notice",
        "killed": f"was killed by {run.signal}",
        "stopped": f"was stopped by the rule {run.rule}",
        "crashed": "crashed" if run.exception else f"failed with the exit code {ending.exit_code}",
    }[ending.kind]
    if ending.kind == "vanished" and not run.phase and processes.is_alive(run.process) is None:
        text = "has given no notice of its end"  # after the training, nothing shows whether it is alive
    if run.exception == "SystemExit":
        text = "exited early"
    if ending.kind == "vanished":
        moment += f"; it was last seen at {_last_seen(run)}"
    return f"the job {text} {moment}".rstrip().replace(" ;", ";") + (
        _exception(run) if ending.kind == "crashed" else ""
    )


def _moment(run: Snapshot) -> str:
    if not run.phase:
        return f"after {phases.step_of(run.step, run.steps)}" if run.step else ""
    return ("" if run.step is None else "in ") + phases.moment(run.step, run.steps, run.phase)


def _exception(run: Snapshot) -> str:
    return f": {run.exception}" + (f" at {run.place}" if run.place else "") if run.exception else ""


def _outcome(run: Snapshot) -> str:
    words = {"crashed": f"has crashed with {_exception(run)[2:]}", "stopped": f"was stopped by {run.rule}"}
    return words.get(run.outcome, "has ended")


def _failure_of_a_worker(worker: Snapshot) -> str:
    if worker.outcome == "killed":
        return f", killed by {worker.signal}" if worker.signal else ", which ended without notice"
    return f", with {_exception(worker)[2:]}" if worker.exception else ", for which the others were waiting"


def _places(live: Sequence[Snapshot]) -> Iterator[str]:
    groups: dict[tuple[object, ...], list[Snapshot]] = {}
    for each in sorted(live, key=lambda each: (each.role, each.rank or 0)):
        groups.setdefault((each.role, each.step, each.phase, each.waits_at), []).append(each)
    # The few that are elsewhere matter most.
    for alike in sorted(groups.values(), key=lambda alike: (bool(alike[0].role), len(alike)))[:_SHOWN]:
        first, since = alike[0], time.time() - max(each.moved for each in alike)
        place = f"; at {first.waits_at}" if first.waits_at else ""
        moment = "at work" if first.role and first.phase == phases.STARTING else _moment(first)
        yield f"  {_who(alike)}: {moment}; last moved {phases.duration(since)} ago{place}"
    if len(groups) > _SHOWN:
        yield f"  and {counted(len(groups) - _SHOWN, 'more place')}; --json lists each rank"


def _who(alike: Sequence[Snapshot]) -> str:
    role = alike[0].role
    if alike[0].rank is None:
        return counted(len(alike), role) if role else "the trainer"
    return numbered("rank", [each.rank or 0 for each in alike]) + (f" of the {role}s" if role else "")


def is_gone(checkpoint: str) -> bool:
    """Some frameworks remove the old one before they save the next. On another machine, nothing shows that."""
    return os.path.isdir(os.path.dirname(checkpoint)) and not os.path.exists(checkpoint)


def _checkpoint(path: str) -> str:
    return path + (", which is no longer there" if is_gone(path) else "") if path else "this job has saved none"


def _last_seen(run: Snapshot) -> str | None:
    seen = max(run.seen, run.moved)
    return datetime.fromtimestamp(seen, timezone.utc).isoformat(timespec="seconds") if 0 < seen < 1e11 else None
