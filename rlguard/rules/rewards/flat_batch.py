"""Finds why a batch has nothing to learn from, as far as it shows. The deepest cause comes first."""

from rlguard.events import Reason, Rollouts
from rlguard.rules.base import quoted
from rlguard.rules.rewards import dead_reward, groups


def from_settings(rollouts: Rollouts) -> Reason | None:
    """The rewards differ, or would have, so no other finding about them explains this."""
    names = rollouts.names
    if rollouts.all_masked:
        limit, masking = names.get("max_length", "the length limit"), names.get("mask_truncated", "that masking")
        return Reason("every completion was masked out of the loss", f"raise {limit}, or switch off {masking}")
    if rollouts.no_loss_tokens:
        return Reason("every token was masked out of the loss", f"check {names.get('loss_mask', 'the loss mask')}")
    return groups_of_one(rollouts) or _without_weight(rollouts)


def from_responses(rollouts: Rollouts) -> Reason:
    if _are_identical(rollouts):
        fix = rollouts.names.get("sampling", "check the temperature, top-k and the engine's seeds")
        return Reason("all responses to each prompt were the same tokens", fix)
    for name, hidden in rollouts.hidden.items():
        return dead_reward.blind(f"the reward function {quoted([name])}", hidden)
    rewards = {rollouts.rewards[row] for rows in groups.usable(rollouts) for row in rows}
    cause = "all responses to each prompt got the same reward"
    if len(rewards) == 1:
        cause += f", {min(rewards):g}"
    if (reasons := set(rollouts.stop_reasons or ()) - {None}) and reasons == {"length"}:
        limit = rollouts.names.get("max_length", "the length limit")
        return Reason(
            f"{cause}, and every response was cut off at {limit}", f"raise {limit}, and check the reward function"
        )
    return Reason(cause, "check the reward function, and the prompts' difficulty")


def groups_of_one(rollouts: Rollouts) -> Reason | None:
    alone = len(set(rollouts.groups)) == len(rollouts.groups)
    if alone and rollouts.baseline != "own" and len(set(rollouts.rewards)) > 1 and not rollouts.no_loss_tokens:
        cause = "each prompt has one response, and this estimator then gives it no advantage"
        return Reason(cause, f"set {rollouts.names.get('samples', 'the responses for each prompt')} to 2 or more")
    return None


def _without_weight(rollouts: Rollouts) -> Reason | None:
    weights, compared = rollouts.reward_weights or {}, groups.usable(rollouts)
    muted = [
        name
        for name, scores in (rollouts.rewards_by_function or {}).items()
        if weights.get(name) == 0 and any(len({str(scores[row]) for row in rows}) > 1 for rows in compared)
    ]
    if muted:
        return Reason(f"only {quoted(muted)} tells the responses apart, and its weight is 0", "give it a weight")
    return None


def _are_identical(rollouts: Rollouts) -> bool:
    ids = rollouts.ids or [None] * len(rollouts.groups)
    known = [[ids[row] for row in rows if ids[row] is not None] for rows in groups.by_id(rollouts.groups)]
    compared = [responses for responses in known if len(responses) > 1]
    return bool(compared) and all(len(set(responses)) == 1 for responses in compared)
