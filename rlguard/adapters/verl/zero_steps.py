"""Finds the runs and the epochs that would take no step: too few rows, or a resume with a used-up loader."""

from typing import Any

from rlguard.adapters import _callers
from rlguard.adapters.torch import _loader_state
from rlguard.adapters.verl import _sft, _trainer
from rlguard.patch import wrappers
from rlguard.patch.guard import ATTEMPT, NOT_OURS, Call, HookBody, Target, guard, instance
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


@guard(
    Target("torchdata.stateful_dataloader.stateful_dataloader:StatefulDataLoader.load_state_dict", framework="verl"),
    rules=[zero_steps.RULE],
    reads=["state_dict"],
    run_of=instance,
)
def loader_state(call: Call) -> HookBody:
    step = _resumed_step(call)
    if not step:
        yield NOT_OURS
    state, per_epoch = call["state_dict"], len(call.instance)
    if not _loader_state.is_used_up(state, step, per_epoch):
        return
    settings = _trainer.setting(_trainer.config_above(call), "trainer")
    ends = [
        _trainer.setting(settings, "total_training_steps"),
        (_trainer.setting(settings, "total_epochs") or 0) * per_epoch,
    ]
    if all(step < end for end in ends if end):
        yield zero_steps.used_up_loader(step, per_epoch, lambda: call.with_arguments(state_dict={}))


def _resumed_step(call: Call) -> int:
    """Return the step after which verl resumes, or 0 unless the caller's loop takes its first epoch from it."""
    owner: Any = _callers.nearest_self(call)
    if not _callers.derives_from(owner, "verl") and not _sft.is_trainer(owner):
        return 0
    if _sft.is_trainer(owner) or any(cls.__name__ == "CheckpointHandler" for cls in type(owner).__mro__):
        return getattr(owner, "resume_global_step", 0)
    # V1 starts a used-up loader again by itself, and up to 0.6 the loop counts epochs from 0.
    loop = [layer.__code__ for layer in wrappers.of(getattr(owner, "fit", None))[-1:]]
    if loop and "current_epoch" in loop[0].co_varnames and "train_dataloader" in loop[0].co_names:
        return getattr(owner, "global_steps", 0)
    return 0
