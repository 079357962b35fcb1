"""Begins and ends the watch over a run. Adapters call this around a training, or a worker's first piece of work."""

import os
from collections.abc import Callable
from typing import Any

from rlguard.core import failures, past, policy, settings, signals, sparing
from rlguard.core.errors import GuardError
from rlguard.core.lifecycle import ending, watchdog
from rlguard.core.lifecycle.memory import ANY_PHASE, GpuGauge
from rlguard.core.lifecycle.position import Position
from rlguard.core.lifecycle.watch import Watch
from rlguard.core.past import Past
from rlguard.core.run import Run
from rlguard.events import OutOfMemory

_SHORTAGE = "shortage"
"""Under this topic a worker leaves what it knows of its failed allocation."""


def watch_of(run: Run) -> Watch | None:
    return next((each for each in watchdog.of_this_process.watches if each.run is run), None)


def begin(
    run: Run, place: str, is_guarding: Callable[[], bool], gpu: GpuGauge, *, role: str = "", is_training: bool = False
) -> Watch | None:
    """Start the watch. Return None under `rlguard check`, which ends its command before the first step."""
    if settings.REHEARSAL_FOLDER:
        return None
    before, run.position = run.position, Position()
    run.position.memory.gpu = gpu
    if not is_training:  # a save after the training belongs to its last step
        for name in ("step", "steps", "has_started", "checkpoint", "names"):
            setattr(run.position, name, getattr(before, name))
    watch = Watch(run, place, is_guarding, role, is_training)
    watch.timeout = run.channel.timeout()
    watch.begin()
    if is_training:
        own = run.own_past = Past(run.position)
        own.run, run.position.on_ended_steps = "" if run.channel.rank() else watch.state.id, own.see_ended_steps
        past.trainings.append(own)
    watchdog.of_this_process.add(watch)
    return watch


def end(watch: Watch, error: BaseException | None) -> None:
    """Record how the run has ended, and explain a failed allocation."""
    if watch.state.pid != os.getpid():  # a forked child has come back through its parent's call
        return
    position = watch.position
    if error is not None and _is_a_plain_exit(error, position):
        error = None
    watchdog.of_this_process.remove(watch, has_finished=error is None)
    _close_the_past(watch)
    if error is None:
        watch.end(outcome="finished", phase="", is_stalled=False, is_awaited=False)
        return
    step, phase = position.moment_of(error)
    # A search expects some trials to fail, and prunes them with an exception.
    is_training = watch.is_training and not policy.is_in_a_search()
    watch.end(**ending.by(error), step=step, phase=phase, is_training=is_training)
    explain_a_shortage(watch, error)


def worker_has_failed(watch: Watch, error: BaseException) -> None:
    """The exception goes on to the process that runs the loop, which knows the step and so does the talking."""
    watch.note_failure(**ending.by(error))
    if facts := _shortage(watch, error):
        watch.run.channel.post(_SHORTAGE, facts)


def explain_a_shortage(watch: Watch, error: BaseException, is_retried: bool = False) -> None:
    if not (facts := _shortage(watch, error)):
        return
    position = watch.position
    if failures.origin(error) is not error:  # this process's memory says nothing about a worker's
        facts = {name: facts[name] for name in ("device", "phase", "place")} | {"process": "a worker"}
        facts |= watch.run.channel.read(_SHORTAGE) or {}
        watch.run.channel.remove(_SHORTAGE)
    step = position.moment_of(error)[0]
    event = OutOfMemory(**facts, number=step, steps=position.steps, names=position.names, is_retried=is_retried)
    # Others catch the framework's exception by its type. Where it has been caught, only a GuardError stops the run.
    with signals.suppress(*([] if is_retried else [GuardError])):
        watch.run.emit(event, watch.place)


def reset() -> None:
    """End every watch, as rlguard is switched off. How those runs end is then not known."""
    for watch in watchdog.of_this_process.watches:
        watchdog.of_this_process.remove(watch, has_finished=False)
        _close_the_past(watch)
        watch.end(outcome="unwatched")


def _close_the_past(watch: Watch) -> None:
    if watch.is_training and (own := watch.run.own_past) in past.trainings:
        past.trainings.remove(own)
        watch.position.finish()
        watch.position.on_ended_steps = None
        own.take_stock(is_final=True)
        if own.saves and not watch.run.channel.rank():
            with signals.suppress(Exception):  # the store may have gone with the job
                sparing.release(watch.run.channel)


def _shortage(watch: Watch, error: BaseException) -> dict[str, Any]:
    if not (device := failures.lacking_memory(error)):
        return {}
    memory, phase, rank = watch.position.memory, watch.position.moment_of(error)[1], watch.run.channel.rank()
    readings = [(each.steps, each.gpu if device == "GPU" else each.host) for each in memory.readings]
    worker = watch.role and f"the {watch.role}"
    return {
        "device": device,
        "phase": phase,
        "place": failures.place(error),
        "process": worker if rank is None else f"rank {rank}" + (worker and f" of {worker}s"),
        "tokens": memory.tokens.get(phase) or memory.tokens.get(ANY_PHASE),
        "fitted": memory.fitted.get(phase) or memory.fitted.get(ANY_PHASE),
        "in_use": [each for each in readings if each[1] is not None],
    }


def _is_a_plain_exit(error: BaseException, position: Position) -> bool:
    """A loop of the user's may end on `sys.exit()`. A signal handler that does so ends it early."""
    is_at_the_end = not position.steps or (position.step or 0) >= position.steps
    return isinstance(error, SystemExit) and not error.code and is_at_the_end and not signals.from_a_handler(error)
