"""Measures the gap between the rollout engine's log-probs and the actor's, in the trainer's process."""

from typing import Any

from rlguard.adapters.torch import _gap
from rlguard.adapters.verl import _trainer
from rlguard.events import EngineGap
from rlguard.patch.call import Call
from rlguard.patch.guard import guard
from rlguard.patch.targets import Target

_OPTIONS: dict[str, Any] = {"emits": [EngineGap], "reads": ["data"], "run_of": _trainer.of}
_KEYS = ("rollout_log_probs", "old_log_probs", "response_mask")


@guard(Target("verl.utils.debug.metrics:calculate_debug_metrics", "0.6"), **_OPTIONS)
def debug_metrics(call: Call) -> None:
    """This comes before rejection sampling masks the tokens that differ."""
    call.memory(_trainer.of(call))["has debug metrics"] = True
    _describe(call)


@debug_metrics.also("verl.trainer.ppo.ray_trainer:compute_advantage", **_OPTIONS)
def advantages(call: Call) -> None:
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
