"""Holds the checks that TRL's and OpenRLHF's padding functions share."""

from collections.abc import Callable, Sequence
from typing import Any

from rlguard.adapters import _callers
from rlguard.core import signals
from rlguard.patch.guard import Call, HookBody
from rlguard.rules.base import Fault
from rlguard.rules.data import dtype_mismatch, empty_batch


def no_rows(call: Call) -> Fault:
    return empty_batch.found(_callers.describe(_callers.nearest(call)))


def mixed_dtypes(call: Call, parameter: str, outcome: Callable[[Sequence[Any]], Any]) -> HookBody:
    """Check rows of differing types. `outcome` gives the dtype that the function would return for some rows."""
    import torch

    rows = call[parameter]
    if all(map(torch.is_tensor, rows)):
        yield dtype_mismatch.check_empty_rows(rows, outcome(rows), lambda new: call.with_arguments(**{parameter: new}))
        yield dtype_mismatch.check_values(call[parameter], outcome(call[parameter]))


def one_dtype(rows: Sequence[Any]) -> bool:
    """Return whether all rows have one type. That is all that a healthy batch costs."""
    try:
        dtype = rows[0].dtype
        for row in rows:
            if row.dtype is not dtype:
                return False
    except (AttributeError, IndexError) as error:
        signals.pass_on(error)
        return False
    return True
