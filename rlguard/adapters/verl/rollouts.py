"""Gives the Rollouts of every verl trainer, and the gaps to its engine and its reference, in the trainer's process."""

import functools
from numbers import Real
from typing import Any

from rlguard.adapters.torch import _gap
from rlguard.adapters.verl import _trainer
from rlguard.adapters.verl._names import REWARD_FUNCTION
from rlguard.adapters.verl._scored_batch import ScoredBatch
from rlguard.events import EarlyRollouts, EngineGap, ReferenceGap, Rollouts
from rlguard.patch.guard import RUN, Call, HookBody, Target, guard
from rlguard.rules.repairs import Remedy

_OPTIONS: dict[str, Any] = {"emits": [EngineGap], "reads": ["data"], "run_of": _trainer.of}
_KEYS = ("rollout_log_probs", "old_log_probs", "response_mask")


@guard(
    "verl.trainer.ppo.ray_trainer:compute_advantage",
    emits=[Rollouts, EarlyRollouts],
    reads=["data", "adv_estimator"],
    run_of=_trainer.of,
)
def advantages(call: Call) -> HookBody:
    tensors = call["data"].batch
    if tensors is None or "token_level_rewards" not in tensors:
        return
    call.memory(_trainer.of(call))["saw a batch"] = True
    batch = ScoredBatch(call)
    fields, teacher = batch.fields(), batch.has_teacher
    remedies = {Remedy.LEAVE_OUT: batch.leave_out, Remedy.ZERO: batch.zero}
    if batch.baseline != "own":
        call.emit(EarlyRollouts(**fields, other_signal=teacher), remedies)
    yield RUN
    if batch.baseline == "own":  # it may give a NaN a meaning, so its result is awaited
        call.emit(EarlyRollouts(**fields, other_signal=teacher, advantages=batch.advantages), remedies)
    # A KL term in the reward may be a way to learn from the reference model.
    other_signal = teacher or fields["kl_in_reward"]
    call.emit(Rollouts(**fields, **batch.outcome(), other_signal=other_signal), remedies)


@advantages.also(Target("verl.trainer.ppo.v1.trainer_base:PPOTrainer._compute_advantage", "0.9"), reads=["batch"])
def queued_batch(call: Call) -> HookBody:
    """As the outer call, it gives the keys under which V1 keeps the rest of each row."""
    yield RUN


@advantages.also("verl.utils.tracking:Tracking.log", reads=["data"], run_of=_trainer.of)
def step_is_logged(call: Call) -> None:
    """Forks and recipes often bring their own compute_advantage, but still log through verl."""
    trainer = _trainer.of(call) if "critic/advantages/mean" in call["data"] else None
    if trainer is not None and not call.memory(trainer).get("saw a batch"):
        reason = "it makes advantages without verl's compute_advantage, so no reward is checked"
        call.run.coverage.cannot_watch(type(trainer), reason, "rewards")


@guard(
    "verl.trainer.ppo.metric_utils:process_validation_metrics",
    emits=[EarlyRollouts],
    reads=["infos_dict"],
    run_of=_trainer.of,
)
def validation(call: Call) -> None:
    rewards = call["infos_dict"].get("reward")
    if rewards is not None and all(isinstance(reward, Real) for reward in rewards):
        step, names = getattr(_trainer.of(call), "global_steps", None), {"reward_code": REWARD_FUNCTION}
        call.emit(
            EarlyRollouts(training=False, step=step, rewards=list(rewards), groups=range(len(rewards)), names=names)
        )


@guard(Target("verl.utils.debug.metrics:calculate_debug_metrics", "0.6"), **_OPTIONS)
def debug_metrics(call: Call) -> None:
    """This comes before rejection sampling masks the tokens that differ."""
    call.memory(_trainer.of(call))["has debug metrics"] = True
    _describe(call)


@debug_metrics.also("verl.trainer.ppo.ray_trainer:compute_advantage", **_OPTIONS)
def gap_at_advantages(call: Call) -> None:
    tensors = call["data"].batch
    if tensors is not None and _KEYS[0] in tensors and not call.memory(_trainer.of(call)):
        _describe(call)


def _describe(call: Call) -> None:
    tensors, trainer = call["data"].batch, _trainer.of(call)
    if any(key not in tensors for key in _KEYS) or len({tensors[key].shape for key in _KEYS}) > 1:
        return
    config = getattr(trainer, "config", None)
    mode = _trainer.setting(config, "trainer.v1.trainer_mode") if _trainer.setting(config, "trainer.use_v1") else None
    names = " ".join(cls.__name__ for cls in type(trainer).__mro__)
    call.emit(
        EngineGap(
            step=getattr(trainer, "global_steps", None),
            **_gap.between(*(tensors[key] for key in _KEYS)),
            plain_sampling=_gap.is_plain(_trainer.setting(config, "actor_rollout_ref.rollout")),
            lagging=mode not in (None, "sync") or "Async" in names or "OneStepOff" in names,
        )
    )


@guard("verl.trainer.ppo.ray_trainer:compute_advantage", emits=[ReferenceGap], reads=["data"], run_of=_trainer.of)
def reference(call: Call) -> None:
    tensors, trainer = call["data"].batch, _trainer.of(call)
    keys = ("old_log_probs", "ref_log_prob", "response_mask")
    if getattr(trainer, "global_steps", None) != 1 or tensors is None or any(key not in tensors for key in keys):
        return
    settings = functools.partial(_trainer.setting, trainer.config)
    # In bypass mode, the old log-probs are the engine's.
    if not settings("algorithm.rollout_correction.bypass_mode"):
        same = settings("actor_rollout_ref.ref.model.path") in (None, settings("actor_rollout_ref.model.path"))
        same = same and not settings("actor_rollout_ref.model.lora_adapter_path")
        call.emit(ReferenceGap(step=1, **_gap.to_the_reference(*(tensors[key] for key in keys)), same_weights=same))
