"""Runs that would take no step."""

from collections.abc import Sized

from rlguard.guards import _callers
from rlguard.guards.trl._trainers import TRAIN, group_trainers
from rlguard.rules import empty_dataset, zero_steps
from rlguard.runtime.call import Call
from rlguard.runtime.guard import RUN, Steps, Target, guard


@guard(*group_trainers("_get_train_sampler"), rules=[zero_steps.RULE])
def train_sampler(call: Call) -> Steps:
    yield RUN
    sampler = call.result
    if hasattr(sampler, "mini_repeat_count"):
        setting = "generation_batch_size (or per_device_train_batch_size, or gradient_accumulation_steps)"
        yield zero_steps.check_rows(sampler.num_samples, sampler.batch_size, setting)


@guard(
    Target("transformers.trainer:Trainer.train", "0.19", framework="trl"), rules=[empty_dataset.RULE, zero_steps.RULE]
)
def train(call: Call) -> Steps:
    """Covers every trainer, and streams, whose length shows only in the outcome."""
    trainer = call.instance
    if not _callers.derives_from(trainer, "trl"):
        return
    dataset = trainer.train_dataset
    own_loader = _callers.defined_in(trainer.get_train_dataloader, "trl", "transformers")
    if own_loader and isinstance(dataset, Sized) and not len(dataset):
        yield empty_dataset.found(TRAIN, cause="it was given empty, or emptied", fix="check how it is loaded")
        return
    yield RUN
    args = trainer.args
    planned = args.max_steps > 0 or (args.max_steps < 0 and args.num_train_epochs > 0)
    if planned and trainer.state.global_step == 0:
        rows = f"the {len(dataset)} rows" if isinstance(dataset, Sized) else "the stream, after filtering,"
        yield zero_steps.took_none(
            cause=f"{rows} did not fill one batch",
            fix="lower per_device_train_batch_size or generation_batch_size, add data, or raise max_length",
        )
