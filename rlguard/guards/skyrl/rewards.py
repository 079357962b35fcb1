"""Rewards on their way to advantages, in the sync, step-wise and fully async trainers."""

from typing import Any
from weakref import WeakKeyDictionary

from rlguard.guards.skyrl._layout import ENGINE, REWARD_SOURCE, both
from rlguard.guards.skyrl.generator import is_reward
from rlguard.rules import empty_response, groups, malformed_reward, no_signal, non_finite_reward, tied_group
from rlguard.rules.base import Fault
from rlguard.runtime.call import Call
from rlguard.runtime.guard import ATTEMPT, RUN, Steps, guard

_GROUP_RELATIVE = {"grpo", "rloo", "maxrl"}
_BATCH_RELATIVE = {"gae", "reinforce++"}

_neutralised: "WeakKeyDictionary[Any, set[str]]" = WeakKeyDictionary()
_streaks: "WeakKeyDictionary[Any, no_signal.Streak]" = WeakKeyDictionary()


@guard(
    *both("trainer:RayPPOTrainer.postprocess_generator_output"),
    rules=[non_finite_reward.RULE, malformed_reward.RULE, empty_response.RULE, no_signal.RULE],
    reads=["generator_output", "uids"],
)
def postprocess(call: Call) -> Steps:
    trainer, output, uids = call.instance, call["generator_output"], call["uids"]
    rewards, masks = output["rewards"], output["loss_masks"]
    totals = _totals(rewards)

    def neutralise(rows: list[int]) -> None:
        # A masked row's NaN would still reach the loss, so the rewards go as well.
        new_rewards, new_masks = list(rewards), list(masks)
        for row in rows:
            new_rewards[row] = [0.0] * len(rewards[row]) if isinstance(rewards[row], list) else 0.0
            new_masks[row] = [0] * len(masks[row])
        call["generator_output"] = {**output, "rewards": new_rewards, "loss_masks": new_masks}
        _neutralised[trainer] = {uids[row] for row in rows}

    _neutralised.pop(trainer, None)
    if totals:
        yield non_finite_reward.check_groups(totals, uids, REWARD_SOURCE, neutralise)
    yield ATTEMPT
    responses = output["response_ids"]
    empty = [row for row, response in enumerate(responses) if not len(response)]
    if call.error is not None and not totals:
        yield malformed_reward.check_each(rewards, REWARD_SOURCE, is_reward)
    yield empty_response.check(
        empty, len(responses), fatal=isinstance(call.error, (IndexError, ValueError)), source=ENGINE
    )
    if call.error is None and totals:
        yield _streaks.setdefault(trainer, no_signal.Streak()).observe(
            _why_no_signal(trainer, output, masks, totals, uids)
        )


@guard(
    *both("trainer:RayPPOTrainer.compute_advantages_and_returns"),
    rules=[tied_group.RULE, non_finite_reward.RULE],
    reads=["data"],
)
def advantages(call: Call) -> Steps:
    trainer, data = call.instance, call["data"]
    uids, mask = data.metadata["uids"], data["response_mask"]
    estimator = trainer.cfg.trainer.algorithm.advantage_estimator
    neutralised = _neutralised.pop(trainer, set())
    spoiled = [row for row, uid in enumerate(uids) if uid in neutralised]
    # The second half of the repair: these estimators whiten over the batch, which the group must not move.
    hide = estimator in _BATCH_RELATIVE and 0 < len(spoiled) < len(uids) - data.metadata.get("pad_size", 0)
    if hide:
        data["response_mask"] = mask.index_fill(0, mask.new_tensor(spoiled).long(), 0)
    try:
        yield RUN
    finally:
        if hide:
            data["response_mask"] = mask
    result = call.result
    if spoiled:
        result["response_mask"] = mask
        result["advantages"] = result["advantages"].index_fill(0, mask.new_tensor(spoiled).long(), 0)
    if estimator in _GROUP_RELATIVE:
        yield _false_advantages(result, uids)


def _false_advantages(data: Any, uids: list[str]) -> Fault | None:
    scores, last_steps = data["rewards"].sum(dim=-1).tolist(), data.metadata.get("is_last_step")
    if last_steps is None:
        last_steps = data["is_last_step"] if data.get("is_last_step") is not None else [True] * len(uids)
    # In a step-wise run only a trajectory's last step is scored, and all its steps get the advantage.
    every_group = groups.by_id(uids)
    rows = [
        row
        for group in every_group
        if groups.tied([[row for row in group if last_steps[row]]], scores)
        for row in group
    ]
    if not rows:
        return None

    def zero(rows: list[int]) -> None:
        data["advantages"][rows] = data["returns"][rows] = 0

    sizes = (data["advantages"][rows] * data["loss_mask"][rows]).abs().amax(dim=1).tolist()
    return tied_group.check(rows, sizes, setting="trainer.algorithm.grpo_norm_by_std=false", zero=zero)


def _totals(rewards: Any) -> list[float] | None:
    """None if a reward is malformed."""
    try:
        if any(getattr(reward, "ndim", 0) for reward in rewards):
            return None
        return [float(sum(reward) if isinstance(reward, list) else reward) for reward in rewards]
    except (TypeError, ValueError):
        return None


def _why_no_signal(
    trainer: Any, output: Any, masks: Any, totals: list[float], uids: list[str]
) -> tuple[str, str] | None:
    algorithm = trainer.cfg.trainer.algorithm
    if not any(any(mask) for mask in masks):
        return no_signal.masked("generator.sampling_params.max_generate_length", "generator.apply_overlong_filtering")
    # Distillation learns from a teacher or a KL term, and may have no reward.
    if algorithm.use_kl_in_reward or hasattr(trainer, "teacher_client"):
        return None
    last_steps = output.get("is_last_step") or [True] * len(totals)
    scored = [row for row, last in enumerate(last_steps) if last]
    if algorithm.advantage_estimator in _BATCH_RELATIVE:
        every_group = [scored]
    elif algorithm.advantage_estimator in _GROUP_RELATIVE:
        every_group = [[scored[at] for at in group] for group in groups.by_id(uids[row] for row in scored)]
    else:
        return None
    return no_signal.TIED if len(groups.tied(every_group, totals)) == len(every_group) else None
