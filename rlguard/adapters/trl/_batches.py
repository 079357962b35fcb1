"""Reads the ids and the loss mask in a collated batch of TRL's, whose keys vary by trainer and release."""

from collections.abc import Mapping
from typing import Any

from rlguard.adapters.torch import _first_batches
from rlguard.adapters.torch._first_batches import IGNORED, MOST_ROWS, is_ids, unpadded
from rlguard.adapters.trl._pairs import dpo_truncation

Rows = tuple[list[list[int]], list[list[bool]] | None]


def supervised(batch: Mapping[str, Any], pad_id: int | None) -> tuple[Rows, bool] | None:
    """Return the rows, and whether their labels are the ids themselves, not shifted or of another kind."""
    ids, labels = batch.get("input_ids"), batch.get("labels")
    if not (is_ids(ids) and is_ids(labels) and ids.shape == labels.shape):  # type: ignore[union-attr]
        return None
    attention, positions = batch.get("attention_mask"), batch.get("position_ids")
    rows, targets = unpadded(ids, attention), unpadded(labels, attention)
    if getattr(positions, "shape", None) == ids.shape:  # type: ignore[union-attr]
        places = unpadded(positions, attention)
        pairs = zip(_first_batches.unpacked(rows, places), _first_batches.unpacked(targets, places), strict=True)
        # Without an attention mask, the padding is a sequence of its own.
        real = [(row, own) for row, own in pairs if set(row) != {pad_id} or set(own) != {IGNORED}][:MOST_ROWS]
        rows, targets = [row for row, _ in real], [own for _, own in real]
    aligned = all(
        label in (IGNORED, each) for pair in zip(rows, targets, strict=True) for each, label in zip(*pair, strict=True)
    )
    masks = [[label != IGNORED and (at > 0 or not aligned) for at, label in enumerate(own)] for own in targets]
    return (rows, masks), aligned


def preferences(batch: Mapping[str, Any], trainer: Any) -> Rows | None:
    for prefix in ("", "completion_"):
        ids, attention = batch.get(f"{prefix}input_ids"), batch.get(f"{prefix}attention_mask")
        if is_ids(ids) and "completion_mask" in batch:
            return unpadded(ids, attention), _bools(unpadded(batch["completion_mask"], attention))
    sides = [side for side in ("chosen", "rejected", "completion") if is_ids(batch.get(f"{side}_input_ids"))]
    rows = [row for side in sides for row in _column(batch, side, "input_ids")]
    if sides and f"{sides[0]}_labels" in batch:
        return rows, [[label != IGNORED for label in row] for side in sides for row in _column(batch, side, "labels")]
    if not sides or not is_ids(batch.get("prompt_input_ids")):
        return None
    # Up to 0.28, DPO joins and cuts them on their way to the model.
    cut = dpo_truncation(trainer)
    window = slice(-cut.limit, None) if cut.limit and cut.keep_end else slice(cut.limit)
    whole = _first_batches.joined(_column(batch, "prompt", "input_ids") * len(sides), rows)
    return [row[window] for row in whole["ids"]], [mask[window] for mask in whole["loss_mask"]]


def unlabelled(batch: Mapping[str, Any]) -> Rows | None:
    keys = [key for key in ("input_ids", "input_ids_chosen", "input_ids_rejected") if is_ids(batch.get(key))]
    rows = [row for key in keys for row in unpadded(batch[key], batch.get(key.replace("input_ids", "attention_mask")))]
    return (rows, None) if rows else None


def _column(batch: Mapping[str, Any], side: str, name: str) -> list[list[int]]:
    return unpadded(batch[f"{side}_{name}"], batch.get(f"{side}_attention_mask"))


def _bools(rows: list[list[int]]) -> list[list[bool]]:
    return [[bool(each) for each in row] for row in rows]
