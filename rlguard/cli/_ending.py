"""Works out how a job has ended, and which of its processes failed first."""

import dataclasses
import math
import signal
import time
from collections import Counter
from collections.abc import Sequence
from typing import Literal

from rlguard.cli._lives import Launch, Lives, key_of
from rlguard.core.lifecycle import processes
from rlguard.core.lifecycle.watch import LAUNCHER
from rlguard.output.snapshot import Snapshot

Kind = Literal["finished", "stopped", "crashed", "killed", "vanished", "running"]
_SILENCE = 120.0
"""Seconds after which a process on another machine is taken for dead. A network drive may show its writes late."""
_FAILURES: dict[str, Kind] = {"stopped": "stopped", "crashed": "crashed", "killed": "killed"}
_GOOD_ENDS = ("finished", "unwatched")
_REQUESTS_TO_END = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT")


@dataclasses.dataclass
class Ending:
    kind: Kind
    run: Snapshot
    """The one that failed first, or else the one that has come furthest. It is blank if no run has begun."""
    exit_code: int | None = None
    worker: Snapshot | None = None
    """The worker whose failure has ended the run."""
    equally_first: Sequence[Snapshot] = ()
    """Others that have ended without notice, where nothing shows which was first."""
    followers: int = 0
    """How many others failed afterwards."""
    live: Sequence[Snapshot] = ()
    failed: Sequence[Snapshot] = ()
    """Of a job that is still running, those that have failed."""
    earlier_failures: int = 0
    host_peak: int | None = None
    gpu_peak: int | None = None
    checkpoint: str | None = None
    runs: Sequence[Snapshot] = ()
    """Those of the latest attempt, with their workers."""
    is_short_of_memory: bool = False
    """The kernel has killed some process for lack of memory while the job ran."""


def of(lives: Lives, stopping_rule: str, has_gaps: bool) -> Ending | None:
    """`stopping_rule` is one that has raised an error anywhere in the job."""
    known = [run for runs in lives.runs.values() for run in runs.values()]
    if has_gaps:  # the line that ends a run may be among those that are missing
        known = [run for run in known if run.outcome or run.id in lives.positioned]
    leaders = [run for run in known if not run.role]
    leaders += [_uncaught(end, lives) for end in lives.exits.values() if end.outcome]
    current, earlier = _latest_attempt(leaders)
    current = [_with_its_drivers_end(run, lives) for run in current]
    began = min((run.began for run in current), default=0.0)
    launches = _latest_launches(lives, began)
    workers = [run for run in known if run.role not in ("", LAUNCHER) and run.seen >= began - _SILENCE]
    ending = _decide(current, workers, launches, lives, stopping_rule, has_gaps)
    if ending:
        exits = [lives.exits.get(key_of(run), run) for run in current]
        peaks = [each.host_peak for each in (*current, *exits, *workers, ending.run)]
        ending.host_peak = max(filter(None, [*peaks, *(each.host_peak for each in launches)]), default=None)
        ending.gpu_peak = max(filter(None, (run.gpu_peak for run in (*current, *workers))), default=None)
        ending.checkpoint, ending.runs = _checkpoint(current), [*current, *workers]
        if ending.checkpoint == "":  # a restarted job may not have come to its next save
            ending.checkpoint = _checkpoint(earlier) or ""
        failures = Counter(run.rank for run in earlier if run.outcome not in _GOOD_ENDS)
        ending.earlier_failures = max(failures.values(), default=0)
        ending.is_short_of_memory = any(each.kills_for_memory for each in launches)
    return ending


def is_alive(run: Snapshot) -> bool:
    alive = processes.is_alive(run.process)
    return time.time() - max(run.seen, run.moved) < _SILENCE if alive is None else alive


def _decide(
    runs: list[Snapshot],
    workers: list[Snapshot],
    launches: list[Launch],
    lives: Lives,
    stopping_rule: str,
    has_gaps: bool,
) -> Ending | None:
    failed_launch = next((each for each in launches if each.code), None)
    code = failed_launch.code if failed_launch else next((each.code for each in launches), None)
    is_launching = any(each.ended is None and processes.is_alive(each.process) for each in launches)
    live = [run for run in runs if not run.outcome and is_alive(run)]
    live_ids = {run.id for run in live}
    finished = sorted((run for run in runs if run.outcome == "finished"), key=lambda run: run.seen)
    failed = [run for run in runs if run.id not in live_ids and _has_failed(run, lives, code, bool(finished))]
    blank = Snapshot("", "", 0, 0.0, 0.0)
    if (live and not failed_launch) or is_launching:
        behind = min(live, key=lambda run: (not run.is_awaited, run.step or 0, -run.moved), default=None)
        shown = behind or dataclasses.replace((finished or [blank])[-1], phase="")
        return Ending("running", shown, live=[*live, *filter(is_alive, workers)], failed=failed)
    if failed_launch or failed or not finished:
        failed += _strays(lives, runs, failed, failed_launch, code)
    if failed:
        return _first_failure(failed, workers, failed_launch, lives, code)
    last = dataclasses.replace((live or finished or [blank])[-1])
    if failed_launch:
        last.phase = last.phase if live else ""
        last.signal, last.rule = _signal_of(failed_launch, is_sure=False), stopping_rule
        return Ending("killed" if last.signal else "stopped" if stopping_rule else "crashed", last, code)
    cut_off = [run for run in finished if run.notes_its_exit and key_of(run) not in lives.exits and not is_alive(run)]
    if cut_off and code is None and not has_gaps:  # as in a save of the script's own
        return Ending("vanished", cut_off[0])
    if finished or code == 0:
        return Ending("finished", last, code)
    if stopping_rule and lives.has_a_guarded_exit and not runs:  # Hydra catches the exception, and exits
        return Ending("stopped", dataclasses.replace(blank, rule=stopping_rule, phase=""))
    if not runs and not lives.has_a_guarded_exit and (process := lives.first_unended):
        is_running = processes.is_alive(process.process)
        return None if is_running is None else Ending("running" if is_running else "vanished", process)
    return None


def _has_failed(run: Snapshot, lives: Lives, code: int | None, has_trained: bool) -> bool:
    """The program may get over a failed save or evaluation. A failed training stands until another begins."""
    if run.outcome in _GOOD_ENDS:
        return False
    end = lives.exits.get(key_of(run))
    has_lived_on = not end.outcome if end else bool(processes.is_alive(run.process))
    has_gone_on = code == 0 or (code is None and has_trained and has_lived_on)
    return run.is_training or not run.id or not run.outcome or not has_gone_on


def _first_failure(
    failed: list[Snapshot], workers: list[Snapshot], launch: Launch | None, lives: Lives, code: int | None
) -> Ending:
    def order(run: Snapshot) -> tuple[bool, bool, float]:
        """A launcher kills the others once one has crashed, so a death at an unknown time comes after a crash."""
        death = lives.deaths.get(run.process, (math.inf, None))[0]
        return run.is_secondary, not run.is_awaited, run.failed if run.outcome else death

    first = dataclasses.replace(min(failed, key=lambda run: (*order(run), run.step or 0, run.moved)))
    others = {key_of(run): run for run in failed if key_of(run) != key_of(first) and run.rank != first.rank}
    tied = [run for run in others.values() if not first.outcome and order(run) == order(first)]
    ending = Ending(_FAILURES.get(first.outcome, "vanished"), first, code, equally_first=tied)
    ending.followers = len(others) - len(tied)
    if not first.outcome:
        number = lives.deaths.get(first.process, (0, None))[1]
        first.signal = _name(number) if number else _signal_of(launch, is_sure=True) if launch else ""
        ending.kind = "killed" if first.signal else "vanished"
    elif first.outcome == "crashed":
        ending.worker = _failed_worker(first, workers, lives)
    return ending


def _failed_worker(leader: Snapshot, workers: list[Snapshot], lives: Lives) -> Snapshot | None:
    crashed = [each for each in workers if each.outcome and not each.is_secondary]
    if causes := [each for each in crashed if leader.is_secondary or each.exception == leader.exception]:
        return min(causes, key=lambda each: each.failed)
    dead = [each for each in workers if lives.deaths.get(each.process, (math.inf,))[0] < leader.failed]
    if not (leader.is_secondary and dead):
        return next((each for each in workers if each.is_awaited and leader.is_secondary), None)
    first = min(dead, key=lambda each: (not each.is_awaited, lives.deaths[each.process][0]))
    number = lives.deaths[first.process][1]
    return dataclasses.replace(first, outcome="killed", signal=_name(number) if number else "")


def _strays(
    lives: Lives, runs: list[Snapshot], failed: list[Snapshot], launch: Launch | None, code: int | None
) -> list[Snapshot]:
    """Return the processes that crashed before any run, and whose crash is the job's.

    A job may start any number of other programs, which are free to crash.
    """
    since = min((each.began for each in lives.launches.values()), default=0.0)
    strays = [(end, is_guarded) for end, is_guarded in lives.strays if end.failed >= since and code != 0]
    with_a_run = {run.rank for run in runs}
    ranks = [(end, is_guarded) for end, is_guarded in strays if end.rank is not None and end.rank not in with_a_run]
    found = [end for end, is_guarded in ranks if is_guarded]
    known = [*failed, *found]
    if (known or launch) and all(each.is_secondary for each in known):  # it may have crashed while it loaded its model
        found = [end for end, _ in ranks]
    if found or failed:
        return found
    the_command = [end for end, _ in strays if launch and end.pid == launch.child]
    guarded = [end for end, is_guarded in strays if is_guarded]
    return [end for end in the_command if not end.is_secondary] or guarded or the_command


def _uncaught(end: Snapshot, lives: Lives) -> Snapshot:
    """Give the exception that has ended a process the step of its last run."""
    last = max(lives.runs[key_of(end)].values(), key=lambda run: run.seen, default=end)
    kept = ("step", "steps", "rank", "ranks", "checkpoint", "checkpoint_step")
    return dataclasses.replace(end, **{name: getattr(last, name) for name in kept})


def _with_its_drivers_end(run: Snapshot, lives: Lives) -> Snapshot:
    """A Ray job ends with its driver, which may fail in a last save, or over another actor than the one that trains."""
    driver = lives.failed_drivers.get(run.job)
    if not (driver and driver.began <= run.began <= driver.failed) or key_of(run) == key_of(driver):
        return run
    # The driver's exit kills the actors one by one, so the run may still have noticed the loss of another.
    was_taken_along = not driver.is_secondary and (not run.outcome or run.is_secondary)
    if not (was_taken_along or run.outcome == "finished"):
        return run
    taken = ("outcome", "rule", "signal", "exception", "place", "is_secondary", "failed")
    return dataclasses.replace(run, **{name: getattr(driver, name) for name in taken})


def _latest_attempt(runs: list[Snapshot]) -> tuple[list[Snapshot], list[Snapshot]]:
    """Split off the runs after which a rank has trained again, as after a restart or in a second stage."""
    trainings = [run for run in runs if run.is_training]
    newest = max(trainings, key=lambda run: run.began, default=None)
    began: dict[int, float] = {}
    last_seen: dict[object, float] = {}
    for run in trainings:
        began[run.rank or 0] = max(run.began, began.get(run.rank or 0, 0.0))
        last_seen[key_of(run)] = max(run.seen if run.outcome else math.inf, last_seen.get(key_of(run), 0.0))

    def is_earlier(run: Snapshot) -> bool:
        rank = run.rank or 0
        restart = newest.began if newest and rank >= newest.ranks else began.get(rank, 0.0)
        if not run.outcome and processes.is_alive(run.process):
            return False
        ran_inside_another = bool(run.id and run.outcome) and run.seen < last_seen.get(key_of(run), 0.0)
        return restart > max(run.seen, run.moved) or ran_inside_another

    return [run for run in runs if not is_earlier(run)], [run for run in trainings if is_earlier(run)]


def _latest_launches(lives: Lives, began: float) -> list[Launch]:
    newest = max([began, *(each.began for each in lives.launches.values())])
    return [each for each in lives.launches.values() if each.ended is None or each.ended >= newest]


def _checkpoint(runs: list[Snapshot]) -> str | None:
    """A checkpoint is complete once every rank has saved its part."""
    latest: dict[object, Snapshot] = {}
    for run in sorted(runs, key=lambda run: run.checkpoint_step):
        if run.checkpoint is not None:
            latest[run.rank] = run
    return min(latest.values(), key=lambda run: run.checkpoint_step).checkpoint if latest else None


def _signal_of(launch: Launch, is_sure: bool) -> str:
    """A shell exits with 128 plus the number of the signal, and a launcher with 1 after it has passed one on.

    With `is_sure`, a process is known to have ended without notice.
    """
    by_shell = (launch.code or 0) - 128 if (launch.code or 0) - 128 in set(signal.Signals) else None
    requests = [name for name in map(_name, launch.received) if name in _REQUESTS_TO_END]
    if number := launch.signal or (by_shell if is_sure else None):
        return _name(number)
    return requests[-1] if requests else ""


def _name(number: int) -> str:
    return signal.Signals(number).name if number in set(signal.Signals) else f"signal {number}"
