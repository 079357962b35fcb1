"""Guards the functions that build and join DataProto batches."""

from typing import Any

from rlguard.adapters.torch import _padding
from rlguard.adapters.verl import _columns, _filled_keys
from rlguard.adapters.verl._names import REWARD_FUNCTION
from rlguard.patch.guard import ATTEMPT, Call, HookBody, guard
from rlguard.rules.data import empty_batch, malformed_batch, ragged_column
from rlguard.rules.repairs import Edits, set_item

_EXTRA_KEYS = "reward_extra_keys"


@guard(
    "verl.protocol:DataProto.concat", rules=[ragged_column.RULE, malformed_batch.RULE, empty_batch.RULE], reads=["data"]
)
def concat(call: Call) -> HookBody:
    if not isinstance(call["data"], (list, tuple)):
        return
    if not call["data"]:
        yield _padding.no_rows(call)
        return
    if not all(hasattr(part, "non_tensor_batch") for part in call["data"]):
        return
    yield from _fill_reward_keys(call)
    yield from _flatten_disagreeing(call)
    parts = call["data"]
    # Only the first part is asked whether there are tensors, so the others' would be lost without an error.
    if parts[0].batch is None and any(part.batch is not None for part in parts):
        yield malformed_batch.check_layouts([_layout(part) for part in parts], unit="part")
    yield ATTEMPT
    if call.error is not None or any(
        len(column) != len(call.result) for column in call.result.non_tensor_batch.values()
    ):
        yield malformed_batch.check_layouts([_layout(part) for part in parts], unit="part")


@guard("verl.protocol:DataProto.from_dict", rules=[ragged_column.RULE], reads=["non_tensors"])
def from_dict(call: Call) -> HookBody:
    yield ATTEMPT
    columns = call["non_tensors"]
    if isinstance(call.error, ValueError) and columns and (refused := _columns.unstackable(columns)):

        def rebuild() -> Edits:
            cells = {key: _columns.of_cells(columns[key]) for key in refused}
            return call.with_result(call.rerun(non_tensors=columns | cells))

        yield ragged_column.clashing(refused, rebuild)


@guard("verl.protocol:collate_fn", rules=[ragged_column.RULE], reads=["x"])
def collate_items(call: Call) -> HookBody:
    yield ATTEMPT
    items = call["x"]
    if not isinstance(call.error, ValueError) or not items:
        return
    columns: Any = {key: [item.non_tensor_batch.get(key) for item in items] for key in items[0].non_tensor_batch}
    refused = _columns.unstackable(columns)

    def rebuild() -> Edits:
        batch = call.rerun(x=[_with_columns(item, dict.fromkeys(refused)) for item in items])
        return call.with_result(_with_columns(batch, {key: _columns.of_cells(columns[key]) for key in refused}))

    if refused:
        yield ragged_column.clashing(refused, rebuild)


@guard(
    "verl.protocol:union_numpy_dict",
    rules=[ragged_column.RULE, malformed_batch.RULE],
    reads=["tensor_dict1", "tensor_dict2"],
)
def union(call: Call) -> HookBody:
    yield ATTEMPT
    if not isinstance(call.error, TypeError):
        return
    import numpy as np

    first, second = call["tensor_dict1"], call["tensor_dict2"]
    texts = [key for key in second if key in first and second[key].dtype.kind in "US"]

    def join() -> Edits:
        rest = call.rerun(tensor_dict1={key: column for key, column in first.items() if key not in texts})
        return [*(set_item(first, key, column) for key, column in rest.items()), *call.with_result(first)]

    if unequal := [key for key in texts if not np.array_equal(first[key], second[key])]:
        yield malformed_batch.unequal_in_union(unequal)
    elif texts:
        yield ragged_column.text_in_union(texts, join)


def _flatten_disagreeing(call: Call) -> HookBody:
    parts = call["data"]
    shapes: dict[str, list[tuple[int, ...]]] = {}
    for part in parts:
        for key, column in part.non_tensor_batch.items():
            shapes.setdefault(key, []).append(column.shape)
    clashes = {key: each for key, each in shapes.items() if len({shape[1:] for shape in each}) > 1}

    def flattened(part: Any) -> Any:
        columns = part.non_tensor_batch
        return _with_columns(part, {key: _columns.of_cells(columns[key]) for key in clashes if key in columns})

    if clashes:
        yield ragged_column.clashing(clashes, lambda: call.with_arguments(data=[flattened(part) for part in parts]))


def _fill_reward_keys(call: Call) -> HookBody:
    """Each rollout worker lists the extra reward keys of its own rows."""
    import numpy as np

    parts = call["data"]
    examples = {
        key: part.non_tensor_batch[key][0]
        for part in parts
        for key in part.meta_info.get(_EXTRA_KEYS, ())
        if len(part.non_tensor_batch.get(key, ()))
    }
    sparse = [key for key in examples if any(key not in part.non_tensor_batch for part in parts)]

    def filled(part: Any) -> Any:
        lacking = [key for key in sparse if key not in part.non_tensor_batch]
        part = _with_columns(
            part, {key: np.array([ragged_column.filler(examples[key])] * len(part)) for key in lacking}
        )
        part.meta_info = {**part.meta_info, _EXTRA_KEYS: list(examples)}
        return part

    if sparse and all(_EXTRA_KEYS in part.meta_info for part in parts):
        fault = ragged_column.sparse(
            sparse, REWARD_FUNCTION, lambda: call.with_arguments(data=list(map(filled, parts)))
        )
        if (yield fault):
            _filled_keys.note(call, sparse)


def _with_columns(part: Any, columns: dict[str, Any]) -> Any:
    # copy.copy would go through DataProto's __getstate__, which serialises every tensor.
    twin = object.__new__(type(part))
    vars(twin).update(vars(part), non_tensor_batch={**part.non_tensor_batch, **columns})
    return twin


def _layout(part: Any) -> dict[str, str]:
    tensors = {} if part.batch is None else dict(part.batch.items())
    # A nested tensor's length is not a number, and may differ between parts.
    layout = {
        key: "a nested tensor"
        if getattr(value, "is_nested", False)
        else f"a tensor {('N', *value.shape[1:])}".replace("'", "")
        for key, value in tensors.items()
    }
    return layout | dict.fromkeys(part.non_tensor_batch, "not a tensor")
