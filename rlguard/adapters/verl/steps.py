"""Training sets smaller than a batch, in the older trainers and in V1."""

from rlguard.adapters import _callers
from rlguard.adapters.verl import _trainer
from rlguard.patch.call import Call
from rlguard.patch.guard import ATTEMPT, HookBody, guard, instance
from rlguard.rules.lifecycle import zero_steps


@guard(*_trainer.LOADERS, rules=[zero_steps.RULE], run_of=instance)
def data_loader(call: Call) -> HookBody:
    yield ATTEMPT
    trainer = call.instance
    loader = getattr(trainer, "train_dataloader", None)
    if loader is None or trainer.config.trainer.get("val_only", False):
        return
    if call.error is None and not _callers.has_last_word(call):  # a subclass may go on to build another loader
        return
    rows, batch_size = len(trainer.train_dataset), trainer.config.data.train_batch_size
    if getattr(trainer, "steps_per_epoch", None) == 0:
        yield zero_steps.check_rows(rows, batch_size, "data.train_batch_size")
    elif loader.batch_size:
        setting = "data.train_batch_size" if loader.batch_size == batch_size else "data.gen_batch_size"
        yield zero_steps.check_rows(rows, loader.batch_size, setting)
