"""Finds a run of GRPO or RLOO whose rows do not fill one generation batch."""

from rlguard.adapters.trl import _splits
from rlguard.adapters.trl._targets import group_trainers
from rlguard.patch.guard import RUN, Call, HookBody, guard, instance
from rlguard.rules.lifecycle import zero_steps


@guard(*group_trainers("_get_train_sampler"), rules=[zero_steps.RULE], run_of=instance)
def train_sampler(call: Call) -> HookBody:
    yield RUN
    sampler = call.result
    if hasattr(sampler, "mini_repeat_count") and not _splits.own_loader(call):
        setting = "generation_batch_size (or per_device_train_batch_size, or gradient_accumulation_steps)"
        yield zero_steps.check_rows(sampler.num_samples, sampler.batch_size, setting)
