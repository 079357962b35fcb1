"""Says what the rules about rewards mean by a group and by a tie."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable

from rlguard.events import Rollouts


def by_id(ids: Iterable[Hashable]) -> list[list[int]]:
    groups: dict[Hashable, list[int]] = defaultdict(list)
    for row, group in enumerate(ids):
        groups[group].append(row)
    return list(groups.values())


def tied(rollouts: Rollouts, groups: Iterable[list[int]]) -> list[list[int]]:
    """Return the groups of two or more rows whose rewards are finite, and all the same to the estimator."""
    rewards, found = rollouts.rewards, []
    for rows in groups:
        first = rewards[rows[0]]
        for row in rows:
            if rewards[row] != first:
                break
        else:
            if len(rows) > 1 and math.isfinite(first) and _tied_in_each_function(rollouts, rows):
                found.append(rows)
    return found


def _tied_in_each_function(rollouts: Rollouts, rows: list[int]) -> bool:
    if not (rollouts.scales_each_function and rollouts.rewards_by_function):
        return True
    columns = rollouts.rewards_by_function.values()
    return all(len({None if math.isnan(scores[row]) else scores[row] for row in rows}) == 1 for scores in columns)


def starts_with_a_signal(rollouts: Rollouts) -> bool:
    """Say whether all rewards are finite, and those of the first group differ."""
    rewards, ids = rollouts.rewards, rollouts.groups
    for reward, group in zip(rewards, ids, strict=True):
        if reward != rewards[0] and group == ids[0]:
            return math.isfinite(sum(rewards))
    return False


def non_finite_rows(rollouts: Rollouts) -> list[int]:
    """Leave out the rows that the framework takes as unscored."""
    if math.isfinite(sum(rollouts.rewards)):
        return []
    unscored = rollouts.unscored or [False] * len(rollouts.rewards)
    return [row for row, reward in enumerate(rollouts.rewards) if not math.isfinite(reward) and not unscored[row]]


def usable(rollouts: Rollouts) -> list[list[int]]:
    """Return the groups that have a score, and none that is not finite."""
    groups, rewards = by_id(rollouts.groups), rollouts.rewards
    if math.isfinite(sum(rewards)):
        return groups
    bad = set(non_finite_rows(rollouts))
    return [rows for rows in groups if bad.isdisjoint(rows) and any(math.isfinite(rewards[row]) for row in rows)]
