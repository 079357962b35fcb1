"""Dynamic sampling."""

from typing import Any
from weakref import WeakKeyDictionary

from rlguard.guards.skyrl._layout import REWARD_SOURCE, asserts_whole_batches, both
from rlguard.rules import non_finite_reward, resampling, zero_steps
from rlguard.runtime.call import Call
from rlguard.runtime.guard import ATTEMPT, RUN, Steps, guard

_filled: "WeakKeyDictionary[Any, bool]" = WeakKeyDictionary()
"""For each trainer that has sampled, whether it ever filled a batch."""


@guard(
    *both("utils.trainer_utils:handle_filter_sampling"),
    rules=[resampling.RULE, non_finite_reward.RULE],
    reads=["generator_output", "uids", "collected_state"],
)
def all_groups_tied(call: Call) -> Steps:
    output, uids = call["generator_output"], call["uids"]
    yield ATTEMPT
    if call.error is not None:
        if not uids or call.crash_locals().get("kept_uids") != []:  # SkyRL's own verdict on the ties
            return
        yield resampling.all_tied(len(set(uids)), lambda: call.returns((output, uids, True, call["collected_state"])))
    # The filter takes a group with a NaN for a tie, and discards it unsaid.
    totals = [float(sum(reward) if hasattr(reward, "__len__") else reward) for reward in output["rewards"]]
    yield non_finite_reward.check_groups(totals, uids, REWARD_SOURCE, None)


@guard(
    *both("utils.trainer_utils:handle_replace_sampling"),
    *both("utils.trainer_utils:handle_filter_sampling"),
    rules=[resampling.RULE],
    reads=["sampling_config"],
)
def repeated_ids(call: Call) -> Steps:
    yield RUN
    output, uids, keep_sampling, *rest = call.result
    if not keep_sampling and asserts_whole_batches(call):
        samples = call["sampling_config"]["n_samples_per_prompt"]
        yield resampling.check_ids(uids, samples, lambda unique: call.returns((output, unique, keep_sampling, *rest)))


@guard(*both("trainer:RayPPOTrainer.handle_dynamic_sampling"), rules=[zero_steps.RULE])
def count_batches(call: Call) -> Steps:
    yield RUN
    _filled[call.instance] = _filled.get(call.instance, False) or not call.result[2]


@guard(*both("trainer:RayPPOTrainer.train"), rules=[zero_steps.RULE])
def never_filled(call: Call) -> Steps:
    """A resumed run may rightly have nothing left to do, or too little."""
    yield RUN
    trainer = call.instance
    if _filled.pop(trainer, True) is False and trainer.global_step <= 1:
        yield zero_steps.took_none(
            cause="dynamic sampling never found enough groups with differing rewards to fill a batch",
            fix="lower trainer.train_batch_size, check the rewards, or unset trainer.algorithm.dynamic_sampling.type",
        )
