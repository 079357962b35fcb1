"""Guards `zero_pad_sequences`, which every collate_fn calls."""

import functools
from collections.abc import Sequence
from typing import Any

from rlguard.adapters.torch import _padding
from rlguard.patch.guard import Call, HookBody, Target, guard
from rlguard.rules.data import dtype_mismatch, empty_batch


@guard(
    Target("openrlhf.utils.utils:zero_pad_sequences", "0.8.11"),
    Target("openrlhf.datasets.utils:zero_pad_sequences", through="0.8.0"),
    rules=[empty_batch.RULE, dtype_mismatch.RULE],
    reads=["sequences"],
)
def zero_pad(call: Call) -> HookBody:
    rows = call["sequences"]
    if not isinstance(rows, (list, tuple)) or _padding.one_dtype(rows):
        return
    if rows:
        yield from _padding.mixed_dtypes(call, "sequences", _promoted)
    else:
        yield _padding.no_rows(call)


def _promoted(rows: Sequence[Any]) -> Any:
    import torch

    return functools.reduce(torch.promote_types, (row.dtype for row in rows))
