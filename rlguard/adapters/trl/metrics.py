"""The counts, in TRL's training logs. From there they reach `log_history` and every `report_to`."""

from typing import Any

from rlguard.adapters.trl import _origin
from rlguard.adapters.trl._targets import in_transformers
from rlguard.output import dashboard
from rlguard.patch.call import Call
from rlguard.patch.guard import NOT_OURS, RUN, HookBody, guard
from rlguard.rules.repairs import Repair, set_item


@guard(in_transformers("trainer:Trainer.train"))
def training(call: Call) -> HookBody:
    if not _origin.is_trl(call.instance):
        yield NOT_OURS
    call.count_for(call.instance)
    call.notes["alone"] = call.peers.size() == 1
    try:
        yield RUN
    finally:
        if call.outer:  # a callback has run this trainer inside another
            call.count_for(call.outer.instance)


def _nothing_to_add(_: object, outer: Any) -> bool:
    return bool(outer.notes["alone"]) and not dashboard.has_own_counts()


@training.also(in_transformers("trainer:Trainer.log"), reads=["logs"], inner=True, fast_path=_nothing_to_add)
def log(call: Call) -> HookBody:
    """In place, as the trainer counts on its own additions to that dict. An evaluation's metrics stay as they are."""
    logs = call["logs"]
    is_training = call.outer and call.outer.instance is call.instance and ("loss" in logs or "train_loss" in logs)
    if is_training and (counts := call.metrics()):
        yield Repair(lambda: [set_item(logs, *each) for each in counts.items()], "added the counts")
