"""Reads and zeroes tensors of advantages, for the adapters."""

from collections.abc import Sequence
from typing import Any


def furthest_from_zero(advantages: Any, mask: Any) -> list[float]:
    """Return one value for each row.

    A NaN shows even where it is masked, since it would reach the loss from there too.
    """
    counted = advantages * mask
    return list(counted.gather(1, counted.abs().argmax(dim=1, keepdim=True)).flatten().tolist())


def any_counts(advantages: Any, mask: Any) -> bool:
    """Return whether any token that counts has an advantage. The first rows nearly always settle it."""
    return bool((advantages[:8] * mask[:8]).any() or (advantages * mask).any())


def zeroed(tensor: Any, rows: Sequence[int]) -> Any:
    copy = tensor.clone()
    copy[list(rows)] = 0
    return copy
