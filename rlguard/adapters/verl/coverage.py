"""Notes the parts of each run of verl's. Its trainers, their forks and the recipes all start by making a logger."""

from rlguard.adapters import _callers
from rlguard.adapters.verl import _sft, _trainer
from rlguard.patch.call import Call
from rlguard.patch.guard import guard


@guard("verl.utils.tracking:Tracking.__init__")
def training_begins(call: Call) -> None:
    trainer = _callers.nearest_self(call)
    if _sft.is_trainer(trainer):
        call.begins(trainer, "datasets", "batches", "steps")
    elif trainer is not None and not _trainer.setting(trainer, "config.trainer.val_only"):
        call.begins(trainer, "datasets", "batches", "generation", "rewards", "steps")
