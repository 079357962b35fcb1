"""Finds the trainer or worker above a call. verl's functions get a batch, and only their callers show the run."""

import sys
from types import FrameType
from typing import Any

from rlguard.adapters import _callers
from rlguard.patch.call import Call
from rlguard.patch.targets import Target

LOADERS = (
    Target("verl.trainer.ppo.ray_trainer:RayPPOTrainer._create_dataloader"),
    Target("verl.trainer.ppo.v1.trainer_base:PPOTrainer._init_dataloader", "0.9"),
)
_AFTER_ADVANTAGES = ("_step_once", "_compute_advantage", "_fit_compute_advantage", "_update_actor")


def of(call: Call) -> Any:
    """Return the trainer that has made the call, or None."""
    if "trainer" not in call.notes:
        call.notes["trainer"] = _find(call)
    return call.notes["trainer"]


def setting(config: Any, path: str) -> Any:
    for name in path.split("."):
        config = getattr(config, name, None)
    return config


def optimizer(config: Any) -> dict[str, Any]:
    return {name: setting(config, name) for name in ("lr", "weight_decay")}


def config_above(call: Call) -> Any:
    """The run's whole config, which datasets are not given."""
    held = (each for frame in call.callers() for each in (*frame.f_locals.values(), _attributes(frame).get("config")))
    return next((each for each in held if _is_whole_config(each)), None)


def users_code(call: Call) -> str:
    """Return what of the user's comes between the advantages and the gradient, or ''."""
    trainer = of(call)
    if not _callers.derives_from(trainer, "verl"):
        return ""
    loop = next(frame for frame in call.callers() if frame.f_locals.get("self") is trainer)
    if not (loop.f_globals.get("__package__") or "").startswith("verl."):
        return loop.f_code.co_name
    losses = getattr(sys.modules.get("verl.trainer.ppo.core_algos"), "POLICY_LOSS_REGISTRY", {})
    loss = setting(trainer.config, "actor_rollout_ref.actor.policy_loss.loss_mode")
    if loss not in (None, "vanilla") and not _callers.defined_in(losses.get(loss), "verl"):
        return "policy loss"
    return _callers.first_override(trainer, _AFTER_ADVANTAGES, "verl")


def has_own_agent_loop(config: Any) -> bool:
    agent = setting(config, "actor_rollout_ref.rollout.agent")
    named = any(setting(agent, name) for name in ("agent_loop_config_path", "agent_loop_manager_class"))
    return named or setting(agent, "default_agent_loop") not in (None, "single_turn_agent", "tool_agent")


def uses_queue(config: Any) -> bool:
    """The trainers that use a transfer queue log a rollout's error, and go on without that sample."""
    return bool(setting(config, "trainer.use_v1") or setting(config, "transfer_queue.enable"))


def reads_every_row(call: Call) -> bool:
    """Return whether a dataset is being built for a run that goes through whole epochs."""
    config = config_above(call)
    return config is not None and setting(config, "trainer.total_training_steps") is None


def _find(call: Call) -> Any:
    fallback = None
    for frame in call.callers():
        attributes = _attributes(frame)
        if "config" in attributes:
            if "global_steps" in attributes:
                return frame.f_locals["self"]
            fallback = frame.f_locals["self"] if fallback is None else fallback
    return fallback


def _attributes(frame: FrameType) -> dict[str, Any]:
    """Return the attributes of a method's object, without running its __getattr__."""
    return getattr(frame.f_locals.get("self"), "__dict__", {}) if "self" in frame.f_code.co_varnames[:1] else {}


def _is_whole_config(value: object) -> bool:
    return type(value).__name__ == "DictConfig" and hasattr(value, "trainer") and hasattr(value, "data")
