"""Guards `pad`, which every collator and trainer goes through."""

from rlguard.adapters.torch import _padding
from rlguard.patch.guard import ATTEMPT, Call, HookBody, guard
from rlguard.rules.data import dtype_mismatch, empty_batch, malformed_batch


@guard(
    "trl.trainer.utils:pad",
    rules=[empty_batch.RULE, malformed_batch.RULE, dtype_mismatch.RULE],
    reads=["tensors", "padding_value"],
    fast_path=lambda args, _: type(args[0]) is list and _padding.one_dtype(args[0]),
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
