"""Finds rewards that are not numbers, at each place where verl takes them from a reward function."""

from rlguard.adapters import _callers
from rlguard.adapters.verl import _rollouts
from rlguard.adapters.verl._names import REWARD_FUNCTION
from rlguard.patch.guard import ATTEMPT, RUN, Call, HookBody, Target, guard, instance
from rlguard.rules.rewards import malformed_reward

RULES = [malformed_reward.RULE]


@guard(
    "verl.workers.reward_manager.naive:NaiveRewardManager.__call__",
    "verl.workers.reward_manager.dapo:DAPORewardManager.__call__",
    "verl.workers.reward_manager.batch:BatchRewardManager.__call__",
    rules=RULES,
    reads=["data"],
    local_names=["reward", "i"],
    source=_rollouts.in_data,
    run_of=instance,
)
def one_reward(call: Call) -> HookBody:
    yield ATTEMPT
    if call.error is not None and call.crashed_in_own_code() and "reward" in (local := call.crash_locals()):
        yield malformed_reward.check_one(local["reward"], REWARD_FUNCTION, local["i"])


@guard(
    "verl.workers.reward_manager.batch:BatchRewardManager.__call__",
    "verl.workers.reward_manager.prime:PrimeRewardManager.__call__",
    rules=RULES,
    reads=["data"],
    local_names=["scores"],
    source=_rollouts.in_data,
    run_of=instance,
)
def all_rewards(call: Call) -> HookBody:
    yield ATTEMPT
    if call.error is not None and call.crashed_in_own_code() and "scores" in (local := call.crash_locals()):
        yield malformed_reward.check_count(local["scores"], len(call["data"]), REWARD_FUNCTION)
        if isinstance(local["scores"], list):
            yield malformed_reward.check_each(local["scores"], REWARD_FUNCTION, _is_score)


@guard(
    Target("verl.experimental.reward_loop.reward_loop:RewardLoopWorker.compute_score", "0.7.1"),
    rules=RULES,
    reads=["data"],
    source=_rollouts.in_data,
)
def reward_loop(call: Call) -> HookBody:
    yield RUN
    if _callers.has_last_word(call):
        yield malformed_reward.check_one(call.result.get("reward_score", 0.0), REWARD_FUNCTION)


@guard(
    Target("verl.experimental.agent_loop.agent_loop:AgentLoopWorker._postprocess", "0.7.1"),
    rules=RULES,
    reads=["inputs"],
    source=_rollouts.of_agent_loop,
    users_code=lambda call: _callers.first_override(call.instance, ("_postprocess",), "verl"),
)
def agent_loop_scores(call: Call) -> HookBody:
    """One None makes the worker leave out every score. No scores at all is normal: they come later."""
    scores = [output.reward_score for output in call["inputs"]]
    if any(score is not None for score in scores):
        yield malformed_reward.check_each(scores, "the agent loop (reward_score)")


def _is_score(score: object) -> bool:
    return isinstance(score, dict) or malformed_reward.is_number(score)
