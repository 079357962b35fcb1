"""Notes the parts of each run of a transformers.Trainer, whether or not any guard knows that kind of trainer."""

from collections.abc import Sized
from typing import Any

from rlguard.adapters.transformers import _origin, _trainer
from rlguard.events import Part
from rlguard.patch.call import Call
from rlguard.patch.guard import guard


@guard(_trainer.TRAIN, subclasses=True)
def training(call: Call) -> None:
    _begin(call, call.instance)


@training.also(_trainer.BEGINS)
def own_loop(call: Call) -> None:
    if (trainer := _trainer.of_callbacks(call)) is not None:
        _begin(call, trainer)


def _begin(call: Call, trainer: Any) -> None:
    online: tuple[Part, ...] = ("generation", "rewards") if _trainer.learns_from_rewards(trainer) else ()
    # A stream has no rows to look at beforehand, so only its batches show them.
    table: tuple[Part, ...] = ("datasets",) if isinstance(getattr(trainer, "train_dataset", None), Sized) else ()
    call.begins(trainer, *table, "batches", "steps", in_this_process=True)
    # AsyncGRPO scores in a loop of its own.
    call.begins(trainer, *online, in_this_process="async-grpo" not in _origin.kinds(type(trainer)))
