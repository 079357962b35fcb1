"""The data loaders' `collate_fn`."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from rlguard.frameworks import _padding
from rlguard.frameworks.verl import _columns
from rlguard.rules import empty_batch, malformed_batch, ragged_column
from rlguard.rules.repairs import Edits, set_item
from rlguard.runtime.call import Call
from rlguard.runtime.guard import ATTEMPT, Steps, guard

# The chat scheduler, agent loop and SGLang rollout of the releases that stack lists call .tolist() on its cells.
_CHAT = "raw_prompt"


@guard(
    "verl.utils.dataset.rl_dataset:collate_fn",
    rules=[ragged_column.RULE, empty_batch.RULE, malformed_batch.RULE],
    reads=["data_list"],
)
def collate(call: Call) -> Steps:
    rows = call["data_list"]
    if not isinstance(rows, (list, tuple)):
        return
    if not rows:
        yield _padding.no_rows(call)
        return
    yield ATTEMPT
    # A key that some row lacks, or holds as another type, leaves a short column.
    if call.error is not None or {column.shape[0] for column in call.result.values()} - {len(rows)}:
        import torch

        if fault := malformed_batch.check_records(rows, torch.is_tensor):
            yield fault
            return
        yield from _keep_unstackable_cells(call, rows)
    if call.error is None and _stacks_lists(call.wrapped):
        batch = call.result
        if keys := [
            key for key, column in batch.items() if type(column).__name__ == "ndarray" and _needs_cells(key, column)
        ]:
            yield ragged_column.reshaped(keys, lambda: [set_item(batch, k, _cells(k, batch[k], rows)) for k in keys])


def _needs_cells(key: str, column: Any) -> bool:
    return bool(column.ndim > 1 or (key == _CHAT and list in map(type, column)))


def _keep_unstackable_cells(call: Call, rows: Any) -> Steps:
    import torch

    columns: Any = {key: [row[key] for row in rows] for key, value in rows[0].items() if not torch.is_tensor(value)}
    refused = _columns.unstackable(columns)

    def rebuild() -> Edits:
        rest = call.rerun(data_list=[{key: value for key, value in row.items() if key not in refused} for row in rows])
        return call.with_result(rest | {key: _columns.of_cells(columns[key]) for key in refused})

    if refused:
        yield ragged_column.clashing(refused, rebuild)


@functools.cache
def _stacks_lists(collate_fn: Callable[..., Any]) -> bool:
    """True up to verl 0.5.0."""
    return bool(inspect.unwrap(collate_fn)([{"probe": [0]}])["probe"].ndim > 1)


def _cells(key: str, column: Any, rows: Any) -> Any:
    if column.ndim == 1:
        return _columns.of_cells([_columns.of_cells(cell) if isinstance(cell, list) else cell for cell in column])
    if isinstance(rows[0][key], list):
        return _columns.of_cells(column)  # each cell stays the object array that it was
    # numpy squeezes an array to make it fit the others.
    given = [row[key] for row in rows]
    return _columns.of_cells(
        [
            cell if getattr(source, "shape", cell.shape) == cell.shape else source
            for cell, source in zip(column, given, strict=True)
        ]
    )
