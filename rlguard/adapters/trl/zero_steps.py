"""Finds the runs that would take no step."""

from collections.abc import Sized

from rlguard.adapters.transformers import _origin
from rlguard.adapters.trl import _splits
from rlguard.adapters.trl._splits import TRAIN
from rlguard.adapters.trl._targets import group_trainers, in_transformers
from rlguard.events import Dataset, Reason
from rlguard.patch import wrappers
from rlguard.patch.guard import NOT_OURS, RUN, Call, HookBody, guard, instance
from rlguard.rules.base import Fault
from rlguard.rules.lifecycle import zero_steps


@guard(*group_trainers("_get_train_sampler"), rules=[zero_steps.RULE], run_of=instance)
def train_sampler(call: Call) -> HookBody:
    yield RUN
    sampler = call.result
    if hasattr(sampler, "mini_repeat_count") and not _splits.own_loader(call):
        setting = "generation_batch_size (or per_device_train_batch_size, or gradient_accumulation_steps)"
        yield zero_steps.check_rows(sampler.num_samples, sampler.batch_size, setting)


@guard(in_transformers("trainer:Trainer.train"), rules=[zero_steps.RULE], emits=[Dataset], run_of=instance)
def train(call: Call) -> HookBody:
    """Covers every trainer, and streams, whose length shows only in the outcome."""
    trainer = call.instance
    if not _origin.is_trl(trainer):
        yield NOT_OURS
        return
    dataset = trainer.train_dataset
    if isinstance(dataset, Sized) and not _splits.own_loader(call) and not len(dataset):
        reason = Reason("it was given empty, or emptied", "check how it is loaded")
        call.emit(Dataset(label=TRAIN, length=0, why_empty=reason))
        return
    yield RUN
    args = trainer.args
    planned = args.max_steps > 0 or (args.max_steps < 0 and args.num_train_epochs > 0)
    # A run that drew a batch and took no step was stopped by its owner.
    watched = any(map(wrappers.is_ours, wrappers.of(trainer.get_batch_samples)))
    if planned and watched and not call.notes.get("drew a batch"):
        yield _why_no_batch(call)


@train.also(in_transformers("trainer:Trainer.get_batch_samples"), inner=True)
def batches(call: Call) -> HookBody:
    yield RUN
    if call.outer and call.result[0]:
        call.outer.notes["drew a batch"] = True
        call.has_seen_enough()


def _why_no_batch(call: Call) -> Fault | None:
    trainer, dataset = call.instance, call.instance.train_dataset
    if trainer.state.global_step or not _origin.is_stock(trainer, "_inner_training_loop"):
        return None
    if own := _splits.own_loader(call):
        return zero_steps.took_none(cause=f"your own {own} led to no batch", fix=f"check {own}, and the batch size")
    rows = f"the {len(dataset)} rows" if isinstance(dataset, Sized) else "the stream, after filtering,"
    return zero_steps.took_none(
        cause=f"{rows} did not fill one batch",
        fix="lower per_device_train_batch_size or generation_batch_size, add data, or raise max_length",
    )
