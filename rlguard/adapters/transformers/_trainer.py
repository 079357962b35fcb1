"""Names the places that every transformers.Trainer passes, and tells what kind of run it makes."""

from typing import Any

from rlguard.patch.call import Call
from rlguard.patch.targets import Target

TRAIN = "transformers.trainer:Trainer.train"
BEGINS = "transformers.trainer_callback:CallbackHandler.on_train_begin"
"""Every loop calls this, also one that replaces Trainer.train."""


def in_accelerate(path: str) -> Target:
    return Target(f"accelerate.{path}", framework="transformers")


def of_callbacks(call: Call) -> Any:
    """Return the trainer whose CallbackHandler is being called, or None."""
    owners = (frame.f_locals.get("self") for frame in call.callers())
    return next(
        (each for each in owners if getattr(each, "__dict__", {}).get("callback_handler") is call.instance), None
    )


def learns_from_rewards(trainer: Any) -> bool:
    return any(hasattr(trainer, name) for name in ("reward_funcs", "reward_model"))
