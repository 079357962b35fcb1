"""Reads the rows behind a fault's row numbers, for the evidence. Nothing is read unless that is on."""

from collections.abc import Sequence
from typing import Any

from rlguard.adapters.datasets import _tables
from rlguard.events import Source
from rlguard.output.evidence import decode


def table(rows: Any, tokenizer: Any = None) -> Source:
    """Return a reader of the table's rows, without the user's transform. It decodes the columns of ids."""

    def read(number: int) -> dict[str, Any] | None:
        if not _tables.is_table(rows) or number >= len(rows):
            return None
        (row,) = rows.with_format("arrow")[int(number)].to_pylist()
        text = {name: decode(tokenizer, cell) if _is_ids(name, cell) else cell for name, cell in row.items()}
        return {"source_row": int(number), "text": text}

    return read


def renumbered(rows: Any, own: Sequence[int], numbers: Sequence[int]) -> Source:
    """Return a reader for a table whose rows `own` have the `numbers` in the user's data."""
    places, read = dict(zip(numbers, own, strict=True)), table(rows)
    return lambda number: (row := read(places[number])) and {**row, "source_row": number}


def rollout(tokenizer: Any, prompt_ids: Any, ids: Any, **more: Any) -> dict[str, Any]:
    return {"prompt": decode(tokenizer, prompt_ids), "text": decode(tokenizer, ids), **more}


def unpadded(ids: Any, mask: Any) -> list[list[int]]:
    return [row[kept].tolist() for row, kept in zip(ids, mask.bool(), strict=True)]


def _is_ids(name: str, cell: object) -> bool:
    named = "input_ids" in name or name in ("prompt_ids", "chosen_ids", "rejected_ids", "completion_ids")
    return named and isinstance(cell, list) and all(type(each) is int for each in cell)
