"""Crashes in the generator that come from an empty batch, an empty response or a reward that is no number."""

from typing import Any

from rlguard.adapters.datasets import _sources
from rlguard.adapters.skyrl import _rewards
from rlguard.adapters.skyrl._layout import AGENT_LOOP, ENGINE, REWARD_SOURCE, both
from rlguard.adapters.torch import _padding
from rlguard.patch.call import Call
from rlguard.patch.guard import ATTEMPT, HookBody, guard, instance
from rlguard.rules.data import empty_batch
from rlguard.rules.rewards import empty_response, malformed_reward


def _episode(call: Call, _: int) -> dict[str, Any]:
    last_turn = call.crash_locals().get("output_ids")
    return _sources.rollout(call.instance.tokenizer, None, last_turn) | {"prompt": call["prompt"]}


@guard(
    *AGENT_LOOP,
    rules=[empty_response.RULE, malformed_reward.RULE],
    local_names=["output_ids", "per_step_rewards"],
    run_of=instance,
    source=_episode,
)
def agent_loop(call: Call) -> HookBody:
    yield ATTEMPT
    if call.error is None or not call.crashed_in_own_code():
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
def rollout_metrics(call: Call) -> HookBody:
    yield ATTEMPT
    if call.error is None:
        return
    if len(call["responses"]):
        yield malformed_reward.check_each(call["rewards"], REWARD_SOURCE, _rewards.is_valid)
    elif not any(frame.f_code.co_name == "handle_filter_sampling" for frame in call.callers()):
        yield _padding.no_rows(call)  # under that filter, it is the `resampling` rule's to repair
