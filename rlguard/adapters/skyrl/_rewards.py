"""Reads the forms in which a generator gives rewards."""

from typing import Any

from rlguard.core import signals
from rlguard.rules.rewards import malformed_reward


def is_valid(reward: Any) -> bool:
    """Return whether it is one number, or a plain list with one for each token."""
    return all(map(malformed_reward.is_number, reward if isinstance(reward, list) else [reward]))


def totals(rewards: Any) -> list[float] | None:
    """Return each response's whole reward, or None if one is malformed."""
    try:
        if any(getattr(reward, "ndim", 0) for reward in rewards):
            return None
        return [float(sum(reward) if isinstance(reward, list) else reward) for reward in rewards]
    except (TypeError, ValueError) as error:
        signals.pass_on(error)
        return None
