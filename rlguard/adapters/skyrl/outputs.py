"""A generator's output as the trainer takes it: rewards that are no numbers, and responses with no tokens."""

from typing import Any

from rlguard.adapters.datasets import _sources
from rlguard.adapters.skyrl import _rewards
from rlguard.adapters.skyrl._layout import ENGINE, REWARD_SOURCE, both
from rlguard.patch.call import Call
from rlguard.patch.guard import ATTEMPT, HookBody, guard, instance
from rlguard.rules.rewards import empty_response, malformed_reward


def _rollout(call: Call, row: int) -> dict[str, Any]:
    trainer, output = call.instance, call["generator_output"]
    prompt, response = output["prompt_token_ids"][row], output["response_ids"][row]
    return _sources.rollout(trainer.tokenizer, prompt, response, step=trainer.global_step)


@guard(
    *both("trainer:RayPPOTrainer.postprocess_generator_output"),
    rules=[malformed_reward.RULE, empty_response.RULE],
    reads=["generator_output"],
    run_of=instance,
    source=_rollout,
)
def postprocess(call: Call) -> HookBody:
    output = call["generator_output"]
    rewards, responses = output["rewards"], output["response_ids"]
    yield ATTEMPT
    if call.error is not None and not _rewards.totals(rewards):
        yield malformed_reward.check_each(rewards, REWARD_SOURCE, _rewards.is_valid)
    empty = [row for row, response in enumerate(responses) if not len(response)]
    fatal = isinstance(call.error, (IndexError, ValueError))
    yield empty_response.check(empty, len(responses), fatal=fatal, source=ENGINE)
