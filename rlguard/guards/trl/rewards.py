"""What reward functions return."""

import functools
import math
from collections.abc import Mapping
from typing import Any

from rlguard.guards import _spies
from rlguard.guards.trl._trainers import group_trainers, latest_rewards, moved
from rlguard.rules import malformed_reward, non_finite_reward
from rlguard.runtime.call import Call
from rlguard.runtime.guard import ATTEMPT, RUN, Steps, Target, guard

_GROUP = group_trainers("_calculate_rewards")
_ONLINE_DPO = moved("online_dpo", "OnlineDPO", "_calculate_rewards_from_functions")
_SDPO = Target("trl.experimental.sdpo.sdpo_trainer:SDPOTrainer._calculate_rewards", None)
_ASYNC = Target("trl.trainer.async_grpo_trainer:AsyncRolloutLoop._calculate_rewards", None)


@guard(*_GROUP, *_ONLINE_DPO, _SDPO, rules=[malformed_reward.RULE], reads=["prompts"])
def shape(call: Call) -> Steps:
    import torch

    trainer = call.instance
    returned: dict[int, Any] = {}
    spies = [
        function
        if isinstance(function, torch.nn.Module)
        else _spies.spy(function, functools.partial(returned.__setitem__, at))
        for at, function in enumerate(trainer.reward_funcs)
    ]
    with _spies.swapped(trainer, "reward_funcs", spies):
        yield ATTEMPT
    yield from _judge_shapes(call, returned, len(call["prompts"]))


@guard(*_GROUP, _SDPO, rules=[non_finite_reward.RULE])
def infinities(call: Call) -> Steps:
    """The result is already gathered, so every rank makes the same repair."""
    yield RUN
    trainer, rewards = call.instance, call.result
    listed = latest_rewards[trainer] = rewards.tolist()
    if not any(math.isinf(value) for row in listed for value in row):
        return
    # A weight of 0 makes the value NaN, which TRL skips. RLOO's clipping makes it finite.
    weighted = rewards * trainer.reward_weights.to(rewards.device)
    infinite = weighted.isinf()
    if getattr(trainer, "reward_clip_range", None):
        infinite &= weighted.nansum(dim=1, keepdim=True).isnan()
    for column in infinite.any(dim=0).nonzero().flatten().tolist():
        rows = infinite[:, column].nonzero().flatten().tolist()

        def unscore(rows: list[int] = rows, column: int = column) -> None:
            repaired = call.result.clone()
            repaired[rows, column] = float("nan")
            call.returns(repaired)

        yield non_finite_reward.unscored(rows, len(rewards), _name(trainer, column), unscore)


@guard(_ASYNC, rules=[non_finite_reward.RULE, malformed_reward.RULE], reads=["group"])
def async_rewards(call: Call) -> Steps:
    import numpy as np

    yield ATTEMPT
    loop = call.instance
    if call.error is not None:
        returned = dict(zip(range(len(loop.reward_funcs)), call.crash_locals().get("all_rewards", ()), strict=False))
        yield from _judge_shapes(call, returned, len(call["group"].completions))
        return
    for column, rewards in enumerate(call.result):
        if rows := np.isinf(rewards).nonzero()[0].tolist():
            unscore = functools.partial(rewards.__setitem__, rows, np.nan)
            yield non_finite_reward.unscored(rows, len(rewards), _name(loop, column), unscore)


def _judge_shapes(call: Call, returned: Mapping[int, Any], expected: int) -> Steps:
    for column, rewards in returned.items():
        # If TRL took it, only a single value spread over every row is wrong.
        if call.error is None and (not hasattr(rewards, "__len__") or len(rewards) == expected):
            continue
        source = f"the reward function {_name(call.instance, column)}"
        fault = malformed_reward.check_count(rewards, expected, source)
        if fault or not hasattr(rewards, "__len__"):
            yield fault
        else:
            yield malformed_reward.check_each(
                list(rewards), source, lambda reward: reward is None or malformed_reward.is_number(reward)
            )


def _name(trainer: Any, column: int) -> str:
    names = getattr(trainer, "reward_func_names", ())
    return repr(names[column]) if column < len(names) else f"number {column}"
