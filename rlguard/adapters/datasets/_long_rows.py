"""Finds the rows of a dataset that are over a token limit, without tokenising all of them."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from rlguard.core import policy

FITTING_IN_A_ROW = 200
MOST_TRIED = 2000
_PER_MESSAGE = 64
"""A chat template is taken to add at most this many tokens to a message."""


@dataclass
class Search:
    rows: list[int]
    complete: bool
    """Every row that might be too long was tried."""


def search(sizes: Iterable[int], limit: int, is_too_long: Callable[[int], bool], most: int = MOST_TRIED) -> Search:
    """`sizes` bounds each row's tokens. The largest rows go first, so a healthy dataset is soon left alone."""
    suspects = sorted((-size, row) for row, size in enumerate(sizes) if size > limit)
    rows: list[int] = []
    fitting = 0
    for tried, (_, row) in enumerate(suspects):
        if (fitting == FITTING_IN_A_ROW or tried == most) and not policy.is_collecting():
            return Search(sorted(rows), complete=False)
        if is_too_long(row):
            rows.append(row)
            fitting = 0
        else:
            fitting += 1
    return Search(sorted(rows), complete=True)


def most_tokens(value: Any) -> int:
    """Bound the tokens of a text or of messages. A token has at least one byte, and one more may be put in front."""
    if isinstance(value, str):
        return 1 + (len(value) if value.isascii() else len(value.encode(errors="replace")))
    if isinstance(value, Mapping):
        return _PER_MESSAGE + sum(map(most_tokens, value.values()))
    is_sequence = isinstance(value, (list, tuple)) or getattr(value, "ndim", 0) == 1  # pandas gives arrays
    return sum(map(most_tokens, value)) if is_sequence else 0
