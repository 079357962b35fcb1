"""Rollouts with no action token. vLLM is told to give at least one, so they come from agents."""

from rlguard.adapters.openrlhf import _loop
from rlguard.adapters.openrlhf._flags import flag, value
from rlguard.patch.call import Call
from rlguard.patch.guard import ATTEMPT, HookBody, guard, instance
from rlguard.patch.targets import Target
from rlguard.rules.rewards import empty_response

RULES = [empty_response.RULE]
_SOURCE = "the agent or the inference engine"


@guard(
    _loop.MAKE_BATCH,
    rules=RULES,
    reads=["rollout_samples"],
    run_of=instance,
    users_code=_loop.own_maker,
    source=_loop.sample,
)
def before_experience(call: Call) -> HookBody:
    masks = [mask for sample in call["rollout_samples"] for mask in sample.action_mask]
    rows = [row for row, mask in enumerate(masks) if not mask.any()]
    if rows and _loop.has_kl_in_reward(call.instance) and value(call.instance.strategy.args, "algo.kl.target"):
        effect = f"makes the mean KL NaN, and with {flag('algo.kl.target')} every later reward too"
        yield empty_response.check(rows, len(masks), fatal=True, source=_SOURCE, effect=effect)
    else:
        yield empty_response.check(rows, len(masks), fatal=len(rows) == len(masks), source=_SOURCE)


@guard(
    Target("openrlhf.trainer.ray.ppo_actor:ActorPPOTrainer.ppo_train", "0.11.2"),
    rules=RULES,
    local_names=["n_tokens"],
    run_of=instance,
)
def empty_micro_batch(call: Call) -> HookBody:
    """The logs are divided by a micro-batch's tokens on all ranks. Which rows share one is a matter of chance."""
    yield ATTEMPT
    if isinstance(call.error, ZeroDivisionError) and call.crash_locals().get("n_tokens") == 0:
        yield empty_response.single(_SOURCE, effect="left a whole micro-batch without a token")
