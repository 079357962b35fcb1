"""Finds the runs of a transformers.Trainer that take no step. A stream's length shows only in the outcome."""

from collections.abc import Sized
from typing import Any

from rlguard.adapters.transformers import _origin, _tools, _trainer
from rlguard.events import Dataset, Reason
from rlguard.patch import wrappers
from rlguard.patch.guard import RUN, Call, HookBody, guard, instance
from rlguard.rules.base import Fault
from rlguard.rules.lifecycle import zero_steps


@guard(_trainer.TRAIN, rules=[zero_steps.RULE], emits=[Dataset], run_of=instance)
def train(call: Call) -> HookBody:
    trainer = call.instance
    dataset = trainer.train_dataset
    if isinstance(dataset, Sized) and not _origin.users_code(trainer, *_origin.LOADER) and not len(dataset):
        call.emit(Dataset(label="training set", length=0, why_empty=_why_empty(trainer)))
        return
    yield RUN
    args = trainer.args
    planned = args.max_steps > 0 or (args.max_steps < 0 and args.num_train_epochs > 0)
    # A run that drew a batch and took no step was stopped by its owner.
    watched = any(map(wrappers.is_ours, wrappers.of(getattr(trainer, "get_batch_samples", None))))
    if planned and watched and not call.notes.get("drew a batch"):
        yield _why_no_batch(trainer)


@train.also(_trainer.BATCHES, inner=True, subclasses=True)
def batches(call: Call) -> HookBody:
    yield RUN
    if call.outer and call.result[0]:
        call.outer.notes["drew a batch"] = True
        call.has_seen_enough()


def _why_empty(trainer: Any) -> Reason:
    if (tool := _tools.of(trainer)).prepares_rows:
        fix = f"look in {tool.name}'s log for rows that it has dropped, as for {_tools.length_setting(trainer)}"
        return Reason(f"{tool.name} has given the trainer none", fix)
    return Reason("it was given empty, or emptied", "check how it is loaded")


def _why_no_batch(trainer: Any) -> Fault | None:
    dataset = trainer.train_dataset
    if trainer.state.global_step or not _origin.is_stock(trainer, "_inner_training_loop"):
        return None
    if own := _origin.users_code(trainer, *_origin.LOADER):
        return zero_steps.took_none(cause=f"your own {own} led to no batch", fix=f"check {own}, and the batch size")
    rows = f"the {len(dataset)} rows" if isinstance(dataset, Sized) else "the stream, after filtering,"
    size = _tools.of(trainer).names.get("batch_size", "per_device_train_batch_size")
    size += " or generation_batch_size" if _trainer.learns_from_rewards(trainer) else ""
    has_a_limit = _origin.is_trl(trainer) or _tools.of(trainer).name
    fix = (
        f"lower {size}, add data, or raise {_tools.length_setting(trainer)}"
        if has_a_limit
        else f"lower {size}, or add data"
    )
    return zero_steps.took_none(cause=f"{rows} did not fill one batch", fix=fix)
