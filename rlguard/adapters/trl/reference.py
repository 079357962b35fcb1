"""Gives the ReferenceGap of GRPO, RLOO and DPO, from the metrics of their first micro-batch."""

from collections.abc import Mapping
from typing import Any

from rlguard.adapters.transformers import _origin, _reference
from rlguard.adapters.trl._targets import group_trainers, in_transformers, stable
from rlguard.events import ReferenceGap
from rlguard.patch.guard import NOT_OURS, RUN, Call, HookBody, guard, instance

_ANSWER_MASKS = ("completion_mask", "chosen_attention_mask", "rejected_attention_mask")
_LOG_RATIOS = ({"sigmoid"}, {"hinge"}, {"robust"})
"""Under these losses, DPO's rewards are known to be beta times the log-ratio of a whole answer."""


@guard(in_transformers("trainer:Trainer.train"), run_of=instance)
def training(call: Call) -> HookBody:
    yield RUN if _origin.is_trl(call.instance) else NOT_OURS


@training.also(
    *group_trainers("compute_loss"), stable("DPO", "compute_loss"), emits=[ReferenceGap], reads=["inputs"], inner=True
)
def first_loss(call: Call) -> HookBody:
    trainer, inputs = call.instance, call["inputs"]
    if not call.outer or trainer is not call.outer.instance or not trainer.model.training:
        return
    yield RUN
    call.has_seen_enough()
    if trainer.state.global_step or not trainer.beta or not isinstance(inputs, Mapping):
        return
    masks = [inputs[name] for name in _ANSWER_MASKS if name in inputs]
    tokens, rows = sum(int(mask.sum()) for mask in masks), sum(map(len, masks))
    if tokens and (kl := _divergence(trainer, tokens / rows)) is not None:
        event = ReferenceGap(
            step=1,
            kl=kl,
            tokens=tokens,
            same_weights=lambda: _reference.has_the_same_weights(trainer.model, trainer.ref_model),
            dropout=lambda: _reference.dropout_in(trainer.model),
            names={"no_dropout": "set disable_dropout=True"},
        )
        call.emit(event)


def _divergence(trainer: Any, mean_length: float) -> float | None:
    metrics = (getattr(trainer, "_stored_metrics", None) or getattr(trainer, "_metrics", {})).get("train", {})
    if metrics.get("kl"):
        return float(metrics["kl"][-1])
    losses = getattr(trainer.args, "loss_type", ())
    is_plain = ({losses} if isinstance(losses, str) else set(losses or ())) in _LOG_RATIOS
    is_plain &= not any(getattr(trainer.args, name, None) for name in ("reference_free", "precompute_ref_log_probs"))
    if not is_plain or not metrics.get("rewards/chosen") or not metrics.get("rewards/rejected"):
        return None
    sides = abs(metrics["rewards/chosen"][-1]) + abs(metrics["rewards/rejected"][-1])  # their signs may differ
    return float(sides / 2 / trainer.beta / mean_length)
