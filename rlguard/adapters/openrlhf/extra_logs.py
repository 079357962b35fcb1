"""A reward's `extra_logs`, which OpenRLHF stacks and averages as if every row had the same keys, and only numbers."""

from typing import Any

from rlguard.adapters.openrlhf import _loop
from rlguard.patch.call import Call
from rlguard.patch.guard import ATTEMPT, HookBody, guard, instance
from rlguard.rules.data import ragged_column
from rlguard.rules.repairs import Edits, set_attribute
from rlguard.rules.rewards import malformed_reward

_MEAN = "the mean of the other rows"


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
