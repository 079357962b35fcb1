"""`compute_advantage`, which every trainer calls: rewards that are not finite, tied, or constant."""

from typing import Any

from rlguard.guards.verl._names import REWARD_FUNCTION
from rlguard.rules import groups, no_signal, non_finite_reward, tied_group
from rlguard.runtime.call import Call
from rlguard.runtime.guard import RUN, Steps, guard

# These compare a response with its own group only, so a tie should give 0.
_GROUP_RELATIVE = {"grpo", "grpo_vectorized", "grpo_passk", "rloo", "rloo_vectorized", "opo", "gpg"}
_BATCH_RELATIVE = {"gae", "reinforce_plus_plus", "reinforce_plus_plus_baseline"}
_REWARDS = ("token_level_rewards", "token_level_scores", "reward_baselines")


@guard(
    "verl.trainer.ppo.ray_trainer:compute_advantage",
    rules=[non_finite_reward.RULE, tied_group.RULE, no_signal.RULE],
    reads=["data", "adv_estimator"],
)
def advantages(call: Call) -> Steps:
    data = call["data"]
    if data.batch is None or "token_level_rewards" not in data.batch:
        return
    totals = data.batch["token_level_rewards"].sum(dim=-1)
    scores = totals.tolist()
    ids = data.non_tensor_batch["uid"].tolist() if "uid" in data.non_tensor_batch else range(len(scores))
    with_baseline = (totals + data.batch["reward_baselines"]).tolist() if "reward_baselines" in data.batch else scores
    spoiled: set[int] = set()

    def leave_out(rows: list[int]) -> None:
        spoiled.update(rows)
        # Estimators that whiten over the batch would let even a zeroed group move the others.
        sound = data.select_idxs([row for row in range(len(data)) if row not in spoiled] or list(range(len(data))))
        _make_finite(sound)
        call["data"] = sound

    yield non_finite_reward.check_groups(with_baseline, ids, REWARD_FUNCTION, leave_out)
    yield RUN
    if spoiled:
        call.returns(_put_back(data, call.result, call["data"], spoiled))
    estimator = getattr(call["adv_estimator"], "value", call["adv_estimator"])
    flat = estimator in _BATCH_RELATIVE and len(scores) > 1 and scores.count(scores[0]) == len(scores)
    if estimator in _GROUP_RELATIVE:
        every_group = groups.by_id(ids)
        tied = groups.tied(every_group, scores)
        flat = bool(tied) and len(tied) == sum(len(rows) > 1 for rows in every_group)
        yield _false_advantages(call.result.batch, [row for rows in tied for row in rows if scores[row]])
    fault = call.binding.memory.setdefault("streak", no_signal.Streak()).observe(no_signal.TIED if flat else None)
    if fault and not _is_distillation(call):
        yield fault


def _false_advantages(batch: Any, rows: list[int]) -> Any:
    if not rows:
        return None
    values = batch["advantages"]
    # A row has one value, on each token that counts; its first token nearly always does.
    sizes = values[rows, 0].abs()
    if unsure := (batch["response_mask"][rows, 0] == 0).nonzero().flatten().tolist():
        sizes[unsure] = values[[rows[at] for at in unsure]].abs().amax(dim=1)

    def zero(rows: list[int]) -> None:
        values[rows] = batch["returns"][rows] = 0

    return tied_group.check(rows, sizes.tolist(), setting="algorithm.norm_adv_by_std_in_grpo=False", zero=zero)


def _make_finite(data: Any) -> None:
    for key in _REWARDS:
        if key in data.batch:
            data.batch[key] = data.batch[key].nan_to_num(0.0, 0.0, 0.0)


def _put_back(data: Any, result: Any, sound: Any, spoiled: set[int]) -> Any:
    from verl.trainer.ppo.ray_trainer import compute_response_mask

    kept = [row for row in range(len(data)) if row not in spoiled]
    if kept and result is not sound:
        # PF-PPO returns rows drawn with replacement, so drawing some again restores the size.
        return result.select_idxs([row % len(result) for row in range(len(data))])
    if "response_mask" not in data.batch:
        data.batch["response_mask"] = compute_response_mask(data)
    for key in ("advantages", "returns"):
        full = result.batch[key].new_zeros(len(data), *result.batch[key].shape[1:])
        if key == "returns" and "values" in data.batch:
            full.copy_(data.batch["values"])  # a return equal to the value gives the critic no gradient
        if kept:
            full[kept] = result.batch[key]
        data.batch[key] = full
    _make_finite(data)
    return data


def _is_distillation(call: Call) -> bool:
    """A run that learns from a teacher may have no reward. Only the calling trainer's config shows that."""
    for frame in call.callers():
        config = getattr(frame.f_locals.get("self"), "config", None)
        if getattr(getattr(config, "distillation", None), "enabled", False):
            return True
    return False
