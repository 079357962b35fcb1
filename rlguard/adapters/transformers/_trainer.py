"""Names the places that every transformers.Trainer passes, and tells what kind of run it makes."""

from typing import Any

from rlguard.adapters.transformers import _origin, _tools
from rlguard.patch import releases
from rlguard.patch.call import Call
from rlguard.patch.targets import Target

TRAIN = "transformers.trainer:Trainer.train"
BEGINS = "transformers.trainer_callback:CallbackHandler.on_train_begin"
"""Every loop calls this, also one that replaces Trainer.train."""
EVALUATE = "transformers.trainer:Trainer.evaluate"
BATCHES = Target("transformers.trainer:Trainer.get_batch_samples", "4.46", replaceable=True)
"""It draws the batches of one optimizer step."""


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


def place(trainer: Any) -> str:
    """Say where a fault was found, under the name of the package that the user has called."""
    package = _tools.of(trainer).distribution or ("trl" if _origin.is_trl(trainer) else "transformers")
    return f"{releases.label(package)}, {type(trainer).__name__}.train"


def processor_of(trainer: Any) -> Any:
    """Return its tokenizer or processor. Many scripts give that only to the collator."""
    given = vars(trainer).get("processing_class")
    return getattr(vars(trainer).get("data_collator"), "tokenizer", None) if given is None else given
