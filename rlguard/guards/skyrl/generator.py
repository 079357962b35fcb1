"""Crashes in the generator that come from an empty batch, an empty response or a reward that is no number."""

from typing import Any

from rlguard.guards import _padding
from rlguard.guards.skyrl._layout import ENGINE, REWARD_SOURCE, both
from rlguard.rules import empty_batch, empty_response, malformed_reward
from rlguard.runtime.call import Call
from rlguard.runtime.guard import ATTEMPT, Steps, guard


@guard(
    *both("generators.skyrl_gym_generator:SkyRLGymGenerator.agent_loop"),
    rules=[empty_response.RULE, malformed_reward.RULE],
)
def agent_loop(call: Call) -> Steps:
    yield ATTEMPT
    if call.error is None or not call.crashed_in(call.binding.target.package):
        return
    local = call.crash_locals()
    if isinstance(call.error, IndexError) and not len(local.get("output_ids", [0])):
        yield empty_response.single(ENGINE)
    elif isinstance(call.error, (AssertionError, TypeError, ValueError)):
        rewards = [reward for reward, _ in local.get("per_step_rewards", ())]
        yield next(filter(None, (malformed_reward.check_one(reward, REWARD_SOURCE) for reward in rewards)), None)


@guard(
    *both("generators.utils:get_rollout_metrics"),
    rules=[empty_batch.RULE, malformed_reward.RULE],
    reads=["responses", "rewards"],
)
def rollout_metrics(call: Call) -> Steps:
    yield ATTEMPT
    if call.error is None:
        return
    if len(call["responses"]):
        yield malformed_reward.check_each(call["rewards"], REWARD_SOURCE, is_reward)
    elif not any(frame.f_code.co_name == "handle_filter_sampling" for frame in call.callers()):
        yield _padding.no_rows(call)  # under that filter, it is the `resampling` rule's to repair


def is_reward(reward: Any) -> bool:
    """One number, or a plain list with one for each token."""
    return all(map(malformed_reward.is_number, reward if isinstance(reward, list) else [reward]))
