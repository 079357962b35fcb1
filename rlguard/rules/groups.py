"""What the rules about rewards mean by a group and by a tie."""

import math
from collections.abc import Hashable, Iterable, Sequence

from rlguard.events import Rollouts


def by_id(ids: Iterable[Hashable]) -> list[list[int]]:
    groups: dict[Hashable, list[int]] = {}
    for row, group in enumerate(ids):
        groups.setdefault(group, []).append(row)
    return list(groups.values())


def tied(rollouts: Rollouts, groups: Iterable[list[int]]) -> list[list[int]]:
    """The groups of two or more rows whose rewards are finite, and all the same to the estimator."""
    rewards = rollouts.rewards
    scores: Sequence[Hashable] = rewards
    if rollouts.scales_each_function and rollouts.rewards_by_function:
        by_row = zip(*rollouts.rewards_by_function.values(), strict=True)
        scores = [tuple(None if math.isnan(score) else score for score in row) for row in by_row]
    return [
        rows
        for rows in groups
        if len(rows) > 1 and len({scores[row] for row in rows}) == 1 and math.isfinite(rewards[rows[0]])
    ]


def non_finite_rows(rollouts: Rollouts) -> list[int]:
    """Without the rows that the framework takes as unscored."""
    if math.isfinite(sum(rollouts.rewards)):
        return []
    unscored = rollouts.unscored or [False] * len(rollouts.rewards)
    return [row for row, reward in enumerate(rollouts.rewards) if not math.isfinite(reward) and not unscored[row]]


def usable(rollouts: Rollouts) -> list[list[int]]:
    """The groups that have a score, and none that is not finite."""
    groups, rewards = by_id(rollouts.groups), rollouts.rewards
    if math.isfinite(sum(rewards)):
        return groups
    bad = set(non_finite_rows(rollouts))
    return [rows for rows in groups if bad.isdisjoint(rows) and any(math.isfinite(rewards[row]) for row in rows)]
