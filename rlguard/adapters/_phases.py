"""Lets a framework's hooks tell the run where it is. They belong to one guard, whose outermost hook leads."""

import asyncio
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from rlguard.adapters import _shelf
from rlguard.adapters.torch._gpu import CudaGauge
from rlguard.core import signals
from rlguard.core.lifecycle import following
from rlguard.core.lifecycle.position import Outstanding, Position
from rlguard.core.lifecycle.watch import Watch
from rlguard.core.run import Run
from rlguard.events import Saved
from rlguard.patch.call import Call
from rlguard.rules.lifecycle import out_of_memory, stalled
from rlguard.rules.phases import GENERATING, LOADING, UPDATING

LEADS: dict[str, Any] = {"rules": [stalled.RULE, out_of_memory.RULE], "is_needed": True}
"""The options of the hook around the training loop. How a job ends is recorded whichever rules are on."""


def lead(
    call: Call,
    run: Run,
    place: str,
    names: Mapping[str, str],
    *,
    steps: int | None = None,
    last_step: Callable[[], int | None] | None = None,
) -> None:
    """Watch this call as the training. `names` has the settings that bound each phase's memory.

    `last_step` gives the step that was finished last. By default that is the last one to have had an update.
    """
    call.notes.update(run=run, trainer=call.instance)
    if following.watch_of(run) or not (watch := _begin(call, run, place, is_training=True)):
        return
    position = run.position

    def ends(error: BaseException | None) -> None:
        try:
            if error is None and last_step:
                position.step = last_step() or None
            elif error is None and position.step and position.has_been_in(LOADING, GENERATING):
                position.step -= not position.has_been_in(UPDATING)
        finally:
            following.end(watch, error)

    call.afterwards(ends)
    position.names, position.steps, position.checkpoint = names, steps, (0, "")
    watch.beat()


def position_above(call: Call) -> Position | None:
    """Return that of the run from whose loop this call has come, and hand it on to the calls below."""
    if call.outer and "run" in call.outer.notes:
        call.notes.update({name: call.outer.notes[name] for name in ("run", "trainer")})
    return call.notes["run"].position if "run" in call.notes else None


def visit(call: Call, position: Position | None, phase: str, then: Callable[[], object] | None = None) -> None:
    """Put the run into this phase for the length of the call. `then` is done if that returns."""
    if position is None:
        return
    before = position.visit(phase)

    def leave(error: BaseException | None) -> None:
        position.go_back(before, None if isinstance(error, StopIteration) else error)
        if then and error is None:
            then()

    call.afterwards(leave)


def visit_at_any_time(call: Call, run: Run, place: str, phase: str, then: Callable[[], object] | None = None) -> None:
    """Do the same for a call that may also come before or after the training, such as the last save."""
    if following.watch_of(run):
        visit(call, run.position, phase, then)
    elif watch := _begin(call, run, place):
        run.position.enter(phase)
        call.afterwards(functools.partial(following.end, watch))


def has_saved(call: Call, saved: Saved, *, is_checked_here: bool | None = False) -> None:
    """Note a complete save. It is checked in this process, in any other, or with None not for this rank to say.

    A run whose saves end in the background has no checkpoint that is known to be complete.
    """
    run = call.notes["run"]
    if is_checked_here is not None:
        call.begins(call.notes["trainer"], "checkpoints", in_this_process=is_checked_here)
    if (
        run.position.checkpoint
        and (watch := following.watch_of(run))
        and not _shelf.is_unsound(run.channel, saved.path)
    ):
        run.position.checkpoint = saved.step, saved.path
        run.past.see_save(saved)
        watch.beat()


def work(call: Call, role: str, phase: str, tokens: int | None = None) -> None:
    """Note a piece of a worker's work, such as a micro-batch. The worker may also be the loop's own process."""
    position, worker = position_for_work(call, role)
    if worker:
        position.enter(phase)
    if tokens:
        position.memory.batch_has_fitted()
        position.memory.tokens[position.phase] = tokens
    call.afterwards(lambda error: following.worker_has_failed(worker, error) if worker and error else position.move())


def worker_steps(call: Call, role: str) -> None:
    """Note a worker's optimizer step, after which its memory is measured."""
    position, worker = position_for_work(call, role)

    def leave(error: BaseException | None) -> None:
        if worker and error:
            following.worker_has_failed(worker, error)
        elif worker:
            position.move()
            position.begin_step(None)

    call.afterwards(leave)


def rollouts(call: Call, role: str, number: int, rows: Callable[[], Iterable[int | None] | None]) -> None:
    """Count these rollouts as outstanding until this coroutine ends."""
    position, task, key = position_for_work(call, role)[0], None, object()
    with signals.suppress(RuntimeError):  # there is no event loop
        task = asyncio.current_task()
    position.outstanding[key] = Outstanding(number, rows, task)
    position.move()

    def leave(_: object) -> None:
        del position.outstanding[key]
        position.move()

    call.afterwards(leave)


def position_for_work(call: Call, role: str) -> tuple[Position, Watch | None]:
    """Return the position of the loop above this call, or else that of this process as a worker, with its watch.

    A worker's watch lasts as long as its process.
    """
    if position := position_above(call):
        return position, None
    run = call.run_of(None)
    watch = following.watch_of(run) or _begin(call, run, call.place, role=role)
    return run.position, watch


def tokens_in(ids: Any) -> int | None:
    """Return the size of a tensor of ids, with its padding. That needs no sync."""
    if not hasattr(type(ids), "numel"):
        return None
    return int(ids.values().numel() if ids.is_nested else ids.numel())


def _begin(call: Call, run: Run, place: str, **kind: Any) -> Watch | None:
    return following.begin(run, place, call.is_guarding, CudaGauge(), **kind)
