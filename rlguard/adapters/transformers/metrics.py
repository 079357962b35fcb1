"""Adds the counts to a Trainer's training logs. From there they reach `log_history` and every `report_to`."""

from typing import Any

from rlguard.adapters.transformers import _trainer
from rlguard.output import dashboard
from rlguard.patch.guard import RUN, Call, HookBody, guard, instance
from rlguard.rules import curves
from rlguard.rules.repairs import Repair, set_item

_ENTROPY = (curves.ENTROPY,)


@guard(_trainer.TRAIN, run_of=instance)
def training(call: Call) -> HookBody:
    dashboard.follow(call.run)
    call.notes.update(run=call.run, alone=call.run.channel.size() == 1)
    try:
        yield RUN
    finally:
        if call.outer:  # a callback has run this trainer inside another
            dashboard.follow(call.outer.run)


def _nothing_to_add(args: tuple[Any, ...], outer: Any) -> bool:
    """Only the logs have the entropy, so it is noted on the way."""
    if "entropy" in args[1]:
        outer.notes["run"].own_past.add_quickly((args[0].state.global_step, _ENTROPY, (args[1]["entropy"],)))
    return bool(outer.notes["alone"]) and not dashboard.has_counted


@training.also("transformers.trainer:Trainer.log", reads=["logs"], inner=True, fast_path=_nothing_to_add)
def log(call: Call) -> HookBody:
    """Add the counts in place, as the trainer counts on its own additions. An evaluation's metrics stay."""
    logs = call["logs"]
    is_training = call.outer and call.outer.instance is call.instance and ("loss" in logs or "train_loss" in logs)
    if is_training and (counts := dashboard.metrics(call.run.channel)):
        yield Repair(lambda: [set_item(logs, *each) for each in counts.items()], "added the counts")
