"""Looks at a Trainer's weights before each save."""

from typing import Any

from rlguard.adapters.torch import _progress
from rlguard.adapters.transformers import _trainer
from rlguard.events import Weights
from rlguard.patch.guard import NOT_OURS, RUN, Call, HookBody, Target, guard


@guard(_trainer.TRAIN, subclasses=True)
def train(call: Call) -> HookBody:
    """Remember the trainer, so that a save in one of its callbacks can be told from any other."""
    yield RUN


@train.also("transformers.trainer:Trainer._save_checkpoint", emits=[Weights], inner=True, subclasses=True)
def checkpoint(call: Call) -> HookBody:
    """Every rank comes here, before the old checkpoints are removed."""
    trainer = call.instance
    if call.outer and call.outer.instance is trainer and (progress := _progress.following(trainer.optimizer)):
        progress.look("save")
        yield from _while_saving(call, trainer)


@train.also("transformers.trainer:Trainer.save_model", emits=[Weights], subclasses=True)
def own_save(call: Call) -> HookBody:
    """The user may call it at any time, also after train() has stopped, and on one rank only."""
    if not _progress.following(getattr(call.instance, "optimizer", None)):
        yield NOT_OURS
    yield from _before_own_save(call, call.instance)


@train.also(
    "transformers.modeling_utils:PreTrainedModel.save_pretrained",
    Target("peft.peft_model:PeftModel.save_pretrained", framework="transformers"),
    _trainer.in_accelerate("accelerator:Accelerator.save_model"),
    _trainer.in_accelerate("accelerator:Accelerator.save_state"),
    emits=[Weights],
    inner=True,
)
def save_in_a_callback(call: Call) -> HookBody:
    assert call.outer
    trainer = call.outer.instance
    if any(each is call.instance for each in (trainer.accelerator, *trainer.model.modules())):
        yield from _before_own_save(call, trainer)


def _before_own_save(call: Call, trainer: Any) -> HookBody:
    if (progress := _progress.following(trainer.optimizer)) and not call.memory(trainer).get("is saving"):
        progress.look_alone("save", trainer.model)
        yield from _while_saving(call, trainer)


def _while_saving(call: Call, trainer: Any) -> HookBody:
    """One way to save calls the next, and one look is enough."""
    call.memory(trainer)["is saving"] = True
    try:
        yield RUN
    finally:
        call.memory(trainer)["is saving"] = False
