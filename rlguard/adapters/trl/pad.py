"""Guards `pad`, which every collator and trainer goes through."""

from typing import Any

from rlguard.adapters.torch import _padding
from rlguard.patch.guard import ATTEMPT, Call, HookBody, guard
from rlguard.rules.data import dtype_mismatch, empty_batch, malformed_batch


def _has_one_dtype(args: tuple[Any, ...], _: object) -> bool:
    """This is all that a healthy batch costs."""
    if type(rows := args[0]) is not list:
        return False
    dtype = rows[0].dtype
    for row in rows:  # noqa: SIM110 (a generator would double the cost)
        if row.dtype is not dtype:
            return False
    return True


@guard(
    "trl.trainer.utils:pad",
    rules=[empty_batch.RULE, malformed_batch.RULE, dtype_mismatch.RULE],
    reads=["tensors", "padding_value"],
    fast_path=_has_one_dtype,
)
def pad(call: Call) -> HookBody:
    rows = call["tensors"]
    listed = isinstance(rows, (list, tuple))
    if listed and not _padding.one_dtype(rows):
        if not rows:
            yield _padding.no_rows(call)
            return
        yield from _padding.mixed_dtypes(call, "tensors", lambda rows: rows[0].dtype)
    yield ATTEMPT
    if call.error is None:
        return
    import torch

    if torch.is_tensor(rows) and rows.ndim and not len(rows):
        yield _padding.no_rows(call)
    elif listed and (fault := malformed_batch.check_for_padding(rows, torch.is_tensor)):
        yield fault
    elif call["padding_value"] is None:
        yield malformed_batch.no_pad_value("tokenizer.pad_token, or pass padding_value")
