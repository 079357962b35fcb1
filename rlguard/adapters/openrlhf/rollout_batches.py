"""Checks a batch on its way to the experience maker: empty rollouts, uneven ranks and `extra_logs`."""

from typing import Any

from rlguard.adapters.openrlhf import _loop
from rlguard.adapters.openrlhf._flags import flag, value
from rlguard.adapters.openrlhf._layout import Layout
from rlguard.patch.guard import ATTEMPT, Call, HookBody, Target, guard, instance
from rlguard.rules.data import batch_stride, ragged_column
from rlguard.rules.repairs import Edits, set_attribute
from rlguard.rules.rewards import empty_response, malformed_reward

RULES = [empty_response.RULE]
_SOURCE = "the agent or the inference engine"
_MEAN = "the mean of the other rows"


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


@guard(
    _loop.MAKE_BATCH,
    rules=[batch_stride.RULE],
    reads=["rollout_samples"],
    run_of=instance,
    users_code=_loop.own_maker,
)
def incomplete_batch(call: Call) -> HookBody:
    layout = Layout(call.instance.strategy.args)
    rows = sum(len(sample.sequences) for sample in call["rollout_samples"])
    if rows != layout.rows and (jam := layout.first_jam(rows)):
        cause = f"the episode ends on an incomplete batch; {layout.dealing()}"
        fix = f"pass {flag('train.dynamic_batch_enable')} with ZeRO-3, or make a group divide evenly: "
        unit = layout.ranks[jam.model] * layout.rollout_micro_batch
        fix += f"{flag('rollout.n_samples_per_prompt')} a multiple of {unit}"
        yield batch_stride.uneven_ranks("a batch", rows, jam.shares, jam.harm, cause, fix)


@guard(
    _loop.MAKE_BATCH, rules=[ragged_column.RULE], reads=["rollout_samples"], run_of=instance, users_code=_loop.own_maker
)
def differing_keys(call: Call) -> HookBody:
    samples = call["rollout_samples"]
    infos = [getattr(sample, "info", None) or {} for sample in samples]
    keys = list(dict.fromkeys(key for info in infos for key in info))
    sparse = [key for key in keys if key != "reward" and any(key not in info for info in infos)]
    if not sparse or any(("reward" in info) != ("reward" in keys) for info in infos):  # that is `malformed-reward`
        return

    def fill() -> Edits:
        import torch

        means = {key: torch.stack([info[key].float() for info in infos if key in info]).mean(dim=0) for key in sparse}
        # In one order, because the ranks add up their logs key by key.
        filled = [{key: info[key] if key in info else means[key].clone() for key in keys} for info in infos]
        return [set_attribute(sample, "info", info) for sample, info in zip(samples, filled, strict=True)]

    yield ragged_column.sparse(sparse, _loop.reward_source(call.instance.strategy.args), fill, _MEAN)


@guard(_loop.READ_RESPONSE, rules=[ragged_column.RULE, malformed_reward.RULE], reads=["response"], run_of=instance)
def no_number(call: Call) -> HookBody:
    yield ATTEMPT
    if call.error is None:
        return
    response, source = call["response"], _loop.reward_source(call.instance.args)
    logs: dict[str, Any] = response.get("extra_logs") or {}
    given = {key: each for key, each in logs.items() if each is not None}
    for key, each in given.items():
        if isinstance(each, (str, dict)):
            yield malformed_reward.unloggable(key, each, source)
            return

    def without_none() -> Edits:
        return call.with_result(call.rerun(response={**response, "extra_logs": given}))

    if gaps := [key for key in logs if key not in given]:
        yield ragged_column.sparse(gaps, source, without_none, _MEAN)
