"""Gives the Rollouts of GRPO and RLOO, and GRPO's gap to its inference engine."""

import math
from collections.abc import Sequence
from typing import Any

from rlguard.adapters import _callers
from rlguard.adapters.torch import _gap
from rlguard.adapters.transformers import _origin, _scores
from rlguard.adapters.trl._generation_batch import (
    AFTER_IT,
    BEFORE_THE_ESTIMATOR,
    GENERATE,
    OF_ONE_FUNCTION,
    OF_SEVERAL,
    GenerationBatch,
)
from rlguard.adapters.trl._targets import group_trainers, stable
from rlguard.events import EarlyRollouts, EngineGap, Rollouts
from rlguard.patch.guard import RUN, Call, HookBody, Target, frame_of, guard, instance
from rlguard.rules import curves
from rlguard.rules.repairs import Edits, Remedy

TEXTS = frame_of(*group_trainers(GENERATE), local_names=["prompt_ids", "prompt_mask", "completions"], emits=[Rollouts])
LENGTHS = frame_of(
    *group_trainers(GENERATE, through="0.23.0"),
    *group_trainers("_generate", since="0.26"),
    local_names=["completion_lengths"],
    emits=[Rollouts],
)
_OF_THE_RESPONSES = (curves.LENGTH, curves.AT_LIMIT)
_METRIC = "sampling/sampling_logp_difference/mean"


@guard(
    *group_trainers(GENERATE),
    emits=[Rollouts, EarlyRollouts],
    local_names=["inputs", "rewards", "rewards_per_func", "all_process_advantages", "completion_ids_list"],
    subclasses=True,
    run_of=instance,
)
def generation_batch(call: Call) -> HookBody:
    trainer = call.instance
    if not (memory := call.memory(trainer)):  # asking for these in each step would slow a small model
        memory.update(processes=trainer.accelerator.num_processes, run=call.run, place=call.place)
    batch = call.notes["batch"] = GenerationBatch(call, trainer, memory)
    try:
        yield RUN
        batch.result = call.result
        _announce(call, batch, memory)
    finally:
        # They lead back to this call, and would keep its tensors alive.
        batch.frame = batch.call = batch.result = None


@generation_batch.also(
    *group_trainers("_calculate_rewards"),
    emits=[EarlyRollouts],
    subclasses=True,
    inner=True,
    fast_path=lambda _, outer: outer.notes["batch"].glance,
)
def rewards(call: Call) -> HookBody:
    """They are already gathered, so every rank makes the same repair."""
    yield RUN
    trainer, outer = call.instance, call.outer
    assert outer is not None
    batch: GenerationBatch = outer.notes["batch"]
    if batch.by_function is not call.result:
        batch.glance(call.result)
    # The outcome is awaited if the estimator is safe from them, or if the user's code may yet change them or cope.
    if not batch.rewards or batch.is_finite:
        return
    if not (_callers.has_last_word(call) and _origin.is_stock(trainer, GENERATE)):
        return

    def leave_out(rows: Sequence[int]) -> Edits:
        return [
            *call.with_result(_scores.unscored(call.result, rows)),
            *outer.with_follow_up(lambda finished: batch.finish_leaving_out(finished.result, rows)),
        ]

    batch.was_announced = True
    call.emit(EarlyRollouts.read_from(batch, BEFORE_THE_ESTIMATOR, baseline="group"), {Remedy.LEAVE_OUT: leave_out})


@generation_batch.also(
    Target("accelerate.accelerator:Accelerator.gather", framework="trl"),
    inner=True,
    fast_path=lambda _, outer: outer.notes["batch"].processes == 1,
)
def lengths(call: Call) -> HookBody:
    """TRL gathers them for its metrics. A collective of rlguard's own would hang if one rank's guard had failed."""
    if call.outer and (frame := _callers.nearest(call)):
        wanted = frame.f_locals.get("completion_lengths") is call["tensor"]
        yield RUN
        if wanted:
            call.outer.notes["batch"].gathered_lengths = call.result


def _announce(call: Call, batch: GenerationBatch, memory: dict[str, Any]) -> None:
    if not (batch.was_announced or batch.all_trls) and (final := batch.variable("rewards_per_func")) is not None:
        batch.read(final)
    if not batch.rewards:
        reason = f"its {GENERATE} makes rewards in a way that rlguard cannot read"
        call.run.coverage.cannot_watch(type(batch.trainer), reason, "rewards")
        return
    zero = {Remedy.ZERO: batch.zero}
    # After a sound batch of training, another has nothing to show or to clear.
    sound = not batch.was_announced and math.isfinite(sum(batch.rewards))
    if not (batch.was_announced or (sound and memory.get("sound"))):
        call.emit(EarlyRollouts.read_from(batch, AFTER_IT), {} if batch.scales_over_the_batch else zero)
    if batch.training:
        memory["sound"] = sound
        fields = OF_SEVERAL if len(batch.weights) > 1 else OF_ONE_FUNCTION
        event = Rollouts.read_from(batch, fields, step=batch.step, rewards=batch.rewards, groups=batch.groups)
        run, metrics = memory["run"], batch.trainer._metrics["train"]
        if (lengths := metrics.get("completions/mean_length")) and (cut := metrics.get("completions/clipped_ratio")):
            run.own_past.add_quickly((batch.step, _OF_THE_RESPONSES, (lengths[-1], cut[-1])))
        run.emit(event, memory["place"], zero)


@guard(
    stable("GRPO", "compute_loss"),
    emits=[EngineGap],
    subclasses=True,
    fast_path=lambda args, _: not args[0].use_vllm,
    run_of=instance,
)
def loss(call: Call) -> HookBody:
    yield RUN
    trainer = call.instance
    ends_a_step = trainer.model.training and trainer.accelerator.sync_gradients
    if gaps := ends_a_step and getattr(trainer, "use_vllm", False) and trainer._metrics["train"].get(_METRIC):
        plain = _gap.is_plain(trainer.args) and not trainer.args.generation_kwargs
        step = trainer.state.global_step + 1
        call.emit(EngineGap(step=step, trainer=call.run.name, absolute_gap=gaps[-1], plain_sampling=plain))
