"""Chooses the batches that become Tokens, and gives their rows without padding."""

import itertools
from collections.abc import Sequence
from typing import Any

BATCHES = 4
ROWS = 16
"""Small batches go on until there are this many."""
MOST_ROWS = 64
"""Of one batch. A generation batch may have thousands."""
IGNORED = -100


class FirstBatches:
    def __init__(self) -> None:
        self.done = False
        self._batches = self._rows = 0

    @classmethod
    def kept_in(cls, memory: dict[str, Any]) -> "FirstBatches":
        first: FirstBatches = memory.setdefault("first batches", cls())
        return first

    def count(self, rows: int) -> bool:
        """Count a batch, and return whether it is the last. An unreadable one counts as a row, so the looking ends."""
        self._batches, self._rows = self._batches + 1, self._rows + max(rows, 1)
        self.done = self._batches >= BATCHES and self._rows >= ROWS
        return self.done


def is_ids(value: Any) -> bool:
    return hasattr(value, "is_floating_point") and value.ndim == 2 and not value.is_floating_point()


def unpadded(values: Any, attention: Any = None, most: int | None = MOST_ROWS) -> list[list[Any]]:
    if getattr(values, "is_nested", False):
        return [row.tolist() for row in values.unbind()[:most]]
    rows: list[list[Any]] = values[:most].tolist()
    if getattr(attention, "shape", None) != values.shape:
        return rows
    return [list(itertools.compress(*each)) for each in zip(rows, attention[:most].tolist(), strict=True)]


def unpacked(rows: Sequence[list[Any]], positions: Sequence[list[int]]) -> list[list[Any]]:
    """A sequence begins wherever the position is 0."""
    sequences = []
    for row, places in zip(rows, positions, strict=True):
        starts = [at for at, place in enumerate(places) if not place or not at]
        sequences += [row[start:end] for start, end in itertools.pairwise([*starts, len(row)])]
    return sequences


def joined(prompts: Sequence[Sequence[int]], responses: Sequence[Sequence[int]], masks: Any = None) -> dict[str, Any]:
    """Return the ids and the loss mask of rollouts. Without `masks`, all of a response counts."""
    masks = masks or [[True] * len(response) for response in responses[:MOST_ROWS]]
    rows = list(zip(prompts[:MOST_ROWS], responses, masks, strict=False))
    return {
        "ids": [[*prompt, *response] for prompt, response, _ in rows],
        "loss_mask": [[False] * len(prompt) + [bool(each) for each in mask] for prompt, _, mask in rows],
    }
