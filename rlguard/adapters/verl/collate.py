"""Guards the data loaders' `collate_fn`. It takes about a millisecond, so each call that the guard makes shows."""

import functools
import inspect
from collections.abc import Callable
from numbers import Number
from typing import Any

from rlguard.adapters.torch import _padding
from rlguard.adapters.verl import _columns
from rlguard.core import policy
from rlguard.patch.guard import ATTEMPT, LOOK, Call, HookBody, guard
from rlguard.rules.data import empty_batch, malformed_batch, ragged_column
from rlguard.rules.repairs import Edits, set_item

# The chat scheduler, agent loop and SGLang rollout of the releases that stack lists call .tolist() on its cells.
_CHAT = "raw_prompt"
_IDS = "raw_prompt_ids"
_VERLS_OWN = frozenset({_CHAT, _IDS})
_RULE = ragged_column.RULE.name


def _glance(rows: list[Any], batch: dict[str, Any]) -> object:
    """verl's own columns may need the same repair in every batch, and judging it anew would cost as much again."""
    keys = _to_reshape(batch, len(rows))
    if keys is None or not _VERLS_OWN.issuperset(keys):
        return LOOK
    return None if not keys or policy.repeaters[_RULE](_reshape(batch, keys, rows)) else LOOK


@guard(
    "verl.utils.dataset.rl_dataset:collate_fn",
    rules=[ragged_column.RULE, empty_batch.RULE, malformed_batch.RULE],
    reads=["data_list"],
    fast_path=lambda args, _: (
        _RULE in policy.repeaters and type(rows := args[0]) is list and rows and functools.partial(_glance, rows)
    ),
)
def collate(call: Call) -> HookBody:
    rows = call["data_list"]
    if not isinstance(rows, (list, tuple)):
        return
    if not rows:
        yield _padding.no_rows(call)
        return
    yield ATTEMPT
    keys = _to_reshape(call.result, len(rows)) if call.error is None else None
    if keys is None:
        import torch

        if fault := malformed_batch.check_records(rows, torch.is_tensor):
            yield fault
            return
        yield from _keep_unstackable_cells(call, rows)
        keys = _to_reshape(call.result, len(rows)) if call.error is None else None
    if keys and not _VERLS_OWN.issuperset(keys) and not call.must_repair(ragged_column.RULE):
        # The user's code may do arithmetic on these. If their shapes ever clash, `DataProto.concat` mends that.
        keys = [key for key in keys if key == _IDS or not _holds_numbers(call.result[key])]
    if keys and _stacks_lists(call.wrapped):
        fault = ragged_column.reshaped(keys, functools.partial(_reshape, call.result, keys, rows))
        if (yield fault):
            policy.allow_repeats(fault, call.place)


def _to_reshape(batch: dict[str, Any], size: int) -> list[str] | None:
    """Return None if a column is short, as it is when some row lacks a key or holds it as another type."""
    keys = []
    for key, column in batch.items():
        shape = column.shape
        if shape[0] != size:
            return None
        # A tensor's shape is a torch.Size.
        if type(shape) is tuple and (len(shape) > 1 or (key == _CHAT and list in map(type, column))):
            keys.append(key)
    return keys


def _holds_numbers(column: Any) -> bool:
    """A None among them stands for a missing number."""
    import numpy as np

    kinds = set(map(type, column.flat)) - {type(None)}
    return bool(kinds) and all(issubclass(kind, (Number, np.bool_)) for kind in kinds)


def _keep_unstackable_cells(call: Call, rows: Any) -> HookBody:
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
    """Return True up to verl 0.5.0."""
    return bool(inspect.unwrap(collate_fn)([{"probe": [0]}])["probe"].ndim > 1)


def _reshape(batch: dict[str, Any], keys: list[str], rows: Any) -> Edits:
    return [set_item(batch, key, _columns.of_cells(_cells(key, batch[key], rows))) for key in keys]


def _cells(key: str, column: Any, rows: Any) -> Any:
    if column.ndim == 1:
        return [_columns.of_cells(cell) if isinstance(cell, list) else cell for cell in column]
    if isinstance(rows[0][key], list):
        return column  # each cell stays the object array that it was
    # numpy squeezes an array to make it fit the others.
    pairs = zip(column, (row[key] for row in rows), strict=True)
    return [cell if getattr(source, "shape", cell.shape) == cell.shape else source for cell, source in pairs]
