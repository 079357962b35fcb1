"""Gives SkyRL's Steps in the trainer's process, where every backend reports, and Weights in its FSDP workers."""

import functools
import math
from typing import Any

from rlguard.adapters.skyrl._layout import backend, both
from rlguard.adapters.torch import _gap, _models
from rlguard.events import EngineGap, ReferenceGap, Setup, Step, Weights
from rlguard.patch.guard import RUN, Call, HookBody, guard, instance

_GAP = "minibatch_rollout_logprobs_abs_diff_mean"
_STRATEGY = "distributed.fsdp_strategy:FSDPStrategy"


@guard(
    *both("trainer:RayPPOTrainer.train_critic_and_policy"),
    emits=[Step, EngineGap, ReferenceGap],
    reads=["data"],
    run_of=instance,
)
def training(call: Call) -> HookBody:
    trainer, data = call.instance, call["data"]
    engine, policy = data.get("rollout_logprobs"), data.get("action_log_probs")
    if engine is not None and policy is not None:
        call.notes["has the gap"] = True
        _announce_gap(call, trainer, _gap.between(engine, policy, data["loss_mask"]))
    if trainer.global_step == 1 and (reference := data.get("base_action_log_probs")) is not None:
        if policy is None:  # the default loss spares that pass, and its first mini-batch has the KL term
            call.notes["tokens"] = int(data["loss_mask"].count_nonzero()) // len(reference)
        else:
            _announce_reference(call, trainer, **_gap.to_the_reference(policy, reference, data["loss_mask"]))
    yield RUN


@training.also(*both("trainer:RayPPOTrainer._execute_training_step", "0.4"), reads=["model"], inner=True)
def one_model(call: Call) -> HookBody:
    """Remember which model the metrics that follow belong to."""
    assert call.outer
    call.outer.notes["role"] = call["model"]
    try:
        yield RUN
    finally:
        del call.outer.notes["role"]


@training.also(
    *backend("workers.worker_utils:reduce_metrics"),
    emits=[Step, EngineGap, ReferenceGap],
    reads=["metrics"],
    inner=True,
)
def mini_batches(call: Call) -> None:
    """The logged mean would hide how many of them failed."""
    assert call.outer
    trainer, metrics = call.outer.instance, call["metrics"]
    role = call.outer.notes.get("role")
    if role not in ("policy", "critic"):
        return
    # Later mini-batches have drifted from the engine by this batch's own updates.
    if role == "policy" and metrics.get(_GAP) and "has the gap" not in call.outer.notes:
        _announce_gap(call, trainer, {"absolute_gap": float(metrics[_GAP][0])})
    if role == "policy" and metrics.get("policy_kl") and (tokens := call.outer.notes.pop("tokens", 0)):
        _announce_reference(call, trainer, kl=float(metrics["policy_kl"][0]), tokens=tokens)
    skips = trainer.cfg.trainer.strategy.startswith("fsdp") or None
    taken = call.memory(trainer)
    for at, norm in enumerate(map(float, metrics.get("grad_norm", ()))):
        taken[role] = taken.get(role, 0) + 1
        step = Step(
            step=trainer.global_step,
            role=role,
            number=taken[role],
            gradient_norm=norm,
            learning_rate=functools.partial(_of_step, metrics, f"{role}_lr", at),
            skipped=skips and not math.isfinite(norm),
            **call.run.latest_gap,
        )
        call.emit(step)


def _of_step(metrics: Any, name: str, at: int) -> float | None:
    values = metrics.get(name, ())
    return float(values[at]) if len(values) == len(metrics["grad_norm"]) else None


def _announce_reference(call: Call, trainer: Any, **gap: Any) -> None:
    settings = trainer.cfg.trainer
    call.emit(ReferenceGap(step=1, **gap, same_weights=settings.ref.model.path in (None, settings.policy.model.path)))


def _announce_gap(call: Call, trainer: Any, gap: dict[str, Any]) -> None:
    sampling = trainer.cfg.generator.sampling_params
    plain = _gap.is_plain(sampling) and not getattr(sampling, "additional_kwargs", None)
    lagging = any("Async" in cls.__name__ for cls in type(trainer).__mro__)
    call.emit(EngineGap(step=trainer.global_step, **gap, plain_sampling=plain, lagging=lagging))


@guard(
    *backend(f"{_STRATEGY}.optimizer_step"),
    emits=[Setup, Weights],
    reads=["optimizer", "model", "name"],
    run_of=instance,
)
def optimizer_step(call: Call) -> HookBody:
    role = "critic" if call["name"] == "critic" else "policy"
    progress = call.memory(call.instance)["progress"] = _models.follow(call, call["optimizer"], call["model"], role)
    progress.prepare()
    yield RUN
    # The trainer's process gives the Step.
    progress.after_update([] if call.result is None else [call.result], skips=True, silent=True)


@optimizer_step.also(
    *backend(f"{_STRATEGY}.save_checkpoint"), *backend(f"{_STRATEGY}.save_hf_model"), emits=[Weights], run_of=instance
)
def saving(call: Call) -> None:
    if progress := call.memory(call.instance).get("progress"):
        progress.look("save")
