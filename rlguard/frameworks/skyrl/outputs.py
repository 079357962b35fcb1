"""A generator's output as the trainer takes it: rewards that are no numbers, and responses with no tokens."""

from typing import Any

from rlguard.frameworks import _sources
from rlguard.frameworks.skyrl import _rewards
from rlguard.frameworks.skyrl._layout import ENGINE, REWARD_SOURCE, both
from rlguard.rules import empty_response, malformed_reward
from rlguard.runtime.call import Call
from rlguard.runtime.guard import ATTEMPT, Steps, guard, instance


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
def postprocess(call: Call) -> Steps:
    output = call["generator_output"]
    rewards, responses = output["rewards"], output["response_ids"]
    yield ATTEMPT
    if call.error is not None and not _rewards.totals(rewards):
        yield malformed_reward.check_each(rewards, REWARD_SOURCE, _rewards.is_valid)
    empty = [row for row, response in enumerate(responses) if not len(response)]
    fatal = isinstance(call.error, (IndexError, ValueError))
    yield empty_response.check(empty, len(responses), fatal=fatal, source=ENGINE)
