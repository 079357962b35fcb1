"""Adds the counts to what verl hands to its loggers."""

from rlguard.adapters import _metrics
from rlguard.patch.guard import Call, HookBody, guard


@guard("verl.utils.tracking:Tracking.log", reads=["data"])
def log(call: Call) -> HookBody:
    yield _metrics.added_to(call, "data")
