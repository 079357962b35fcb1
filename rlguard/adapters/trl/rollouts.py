"""Gives the Rollouts of GRPO and RLOO, and GRPO's gap to its inference engine."""

import functools
import math
from collections.abc import Sequence

from rlguard.adapters import _callers
from rlguard.adapters.torch import _gap
from rlguard.adapters.transformers import _origin, _scores
from rlguard.adapters.trl._generation_batch import GENERATE, GenerationBatch
from rlguard.adapters.trl._targets import group_trainers, stable
from rlguard.events import EarlyRollouts, EngineGap, Rollouts
from rlguard.patch.guard import RUN, Call, HookBody, Target, frame_of, guard, instance
from rlguard.rules.repairs import Edits, Remedy

_LOSS = (*_origin.LOSS, "compute_liger_loss")
TEXTS = frame_of(*group_trainers(GENERATE), local_names=["prompt_ids", "prompt_mask", "completions"], emits=[Rollouts])
LENGTHS = frame_of(
    *group_trainers(GENERATE, through="0.23.0"),
    *group_trainers("_generate", since="0.26"),
    local_names=["completion_lengths"],
    emits=[Rollouts],
)
_METRIC = "sampling/sampling_logp_difference/mean"


@guard(
    *group_trainers(GENERATE),
    emits=[Rollouts, EarlyRollouts],
    local_names=["inputs", "rewards", "rewards_per_func", "all_process_advantages", "completion_ids_list"],
    subclasses=True,
    run_of=instance,
)
def generation_batch(call: Call) -> HookBody:
    memory = call.notes["memory"] = call.memory(call.instance)
    if "ranks" not in memory:  # accelerate takes long to answer
        memory["ranks"] = call.instance.accelerator.num_processes
    batch = call.notes["batch"] = GenerationBatch(call.instance, memory)
    try:
        yield RUN
        _announce(call, batch)
    finally:
        # They lead back to this call, and would keep its tensors alive.
        batch.frame = batch.announced = batch.result = None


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
    if not batch.is_readable() or batch.is_finite():
        return
    if not (_callers.has_last_word(call) and _origin.is_stock(trainer, GENERATE)):
        return

    def leave_out(rows: Sequence[int]) -> Edits:
        return [
            *call.with_result(_scores.unscored(call.result, rows)),
            *outer.with_follow_up(lambda finished: batch.finish_leaving_out(finished.result, rows)),
        ]

    batch.announced = batch.fields()
    users_code = functools.partial(_origin.users_code, trainer, *_LOSS)
    event = EarlyRollouts(
        **batch.announced,
        training=batch.training,
        baseline="group",
        users_code=users_code,
        held_back=lambda: _origin.tools_code(trainer, *_LOSS),
    )
    call.emit(event, {Remedy.LEAVE_OUT: leave_out})


@generation_batch.also(
    Target("accelerate.accelerator:Accelerator.gather", framework="trl"),
    inner=True,
    fast_path=lambda _, outer: outer.notes["batch"].ranks == 1,
)
def lengths(call: Call) -> HookBody:
    """TRL gathers them for its metrics. A collective of rlguard's own would hang if one rank's guard had failed."""
    if call.outer and (frame := _callers.nearest(call)):
        wanted = frame.f_locals.get("completion_lengths") is call["tensor"]
        yield RUN
        if wanted:
            call.outer.notes["batch"].gathered_lengths = call.result


def _announce(call: Call, batch: GenerationBatch) -> None:
    trainer, batch.result = call.instance, call.result
    if not (batch.announced or batch.all_trls) and (final := batch.variable("rewards_per_func")) is not None:
        batch.read(final)
    if not batch.is_readable():
        reason = f"its {GENERATE} makes rewards in a way that rlguard cannot read"
        call.run.coverage.cannot_watch(type(trainer), reason, "rewards")
        return
    fields = dict(batch.announced) if batch.announced else batch.fields()
    fields["baseline"], fields["advantages"] = batch.baseline, batch.advantages
    fields["users_code"] = lambda: _origin.users_code(trainer, *_what_comes_later(call))
    fields["held_back"] = lambda: _origin.tools_code(trainer, *_what_comes_later(call))
    zero = {Remedy.ZERO: batch.zero}
    # After a sound batch of training, another has nothing to show or to clear.
    memory, sound = call.notes["memory"], not batch.announced and math.isfinite(sum(fields["rewards"]))
    needed = not (sound and memory.get("sound"))
    if batch.training:
        memory["sound"] = sound
    if needed and not batch.announced:
        call.emit(EarlyRollouts(**fields, training=batch.training), {} if batch.scales_over_the_batch else zero)
    if batch.training:
        fields.update(batch.for_dead_rewards(), all_masked=trainer.mask_truncated_completions and batch.all_masked)
        call.emit(Rollouts.unchecked(fields, rewards=fields["rewards"], groups=fields["groups"]), zero)


def _what_comes_later(call: Call) -> tuple[str, ...]:
    return _LOSS if _callers.has_last_word(call) else (GENERATE, *_LOSS)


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
