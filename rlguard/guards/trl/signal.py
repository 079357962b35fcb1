"""Ties and runs with nothing to learn from, in GRPO, RLOO and Online DPO."""

import math
import operator
from collections.abc import Hashable
from typing import Any
from weakref import WeakKeyDictionary

from rlguard.guards.trl import _trainers
from rlguard.guards.trl._trainers import group_trainers, moved
from rlguard.rules import groups, no_signal, tied_group
from rlguard.runtime.call import Call
from rlguard.runtime.guard import RUN, Steps, guard

_streaks: "WeakKeyDictionary[Any, no_signal.Streak]" = WeakKeyDictionary()


@guard(
    *group_trainers("_generate_and_score_completions"),
    rules=[tied_group.RULE, no_signal.RULE],
)
def advantages(call: Call) -> Steps:
    """Runs once for each generation batch, on values that TRL has already gathered from every rank."""
    trainer = call.instance
    training = trainer.model.training
    yield RUN
    rewards = _trainers.latest_rewards.pop(trainer, None)
    if rewards is None or not training:
        return
    scores = _scores(trainer, rewards)
    every_group = groups.consecutive(len(scores), trainer.num_generations)
    tied = groups.tied(every_group, scores)

    # RLOO subtracts its KL term from the rewards, so its tied groups have true advantages.
    if tied and not (call.binding.target.attribute.startswith("RLOO") and trainer.beta):
        local = call.result["advantages"]
        start = trainer.accelerator.process_index * len(local)
        rows = [row - start for rows in tied for row in rows if 0 <= row - start < len(local)]

        def zero(rows: list[int]) -> None:
            call.result["advantages"] = local.index_fill(0, local.new_tensor(rows).long(), 0)

        scaling = "normalize_advantages=False" if hasattr(trainer, "normalize_advantages") else "scale_rewards=False"
        yield tied_group.check(rows, local[rows].abs().tolist(), setting=scaling, zero=zero)

    reason = no_signal.TIED if len(tied) == len(every_group) else None
    clipped = trainer._metrics["train"].get("completions/clipped_ratio")
    if trainer.mask_truncated_completions and clipped and clipped[-1] == 1:
        reason = no_signal.masked("max_completion_length", "mask_truncated_completions")
    yield _streaks.setdefault(trainer, no_signal.Streak()).observe(reason, trainer.state.global_step)


@guard(*moved("online_dpo", "OnlineDPO", "training_step"), rules=[no_signal.RULE])
def online_dpo_ties(call: Call) -> Steps:
    trainer = call.instance
    margins = trainer.stats.get("objective/scores_margin", ())
    known = len(margins)
    yield RUN
    if len(margins) > known:  # a judge gives no scores
        # The mean over all ranks of chosen minus rejected, which is never negative.
        reason = no_signal.TIED if margins[-1] == 0 else None
        yield _streaks.setdefault(trainer, no_signal.Streak()).observe(reason, trainer.state.global_step)


def _scores(trainer: Any, rewards: list[list[float]]) -> list[Hashable]:
    """Equal for two rows if the trainer cannot tell their rewards apart."""
    weights = trainer.reward_weights.tolist()
    rows = [
        tuple(weighted if math.isfinite(weighted) else None for weighted in map(operator.mul, row, weights))
        for row in rewards
    ]
    if getattr(trainer, "multi_objective_aggregation", "") == "normalize_then_sum":
        return list(rows)
    return [row if None in row else math.fsum(row) for row in rows]  # type: ignore[arg-type]
