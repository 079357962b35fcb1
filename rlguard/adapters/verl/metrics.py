"""The counts, in what verl hands to its loggers."""

from rlguard.adapters import _metrics
from rlguard.patch.call import Call
from rlguard.patch.guard import HookBody, guard


@guard("verl.utils.tracking:Tracking.log", reads=["data"])
def log(call: Call) -> HookBody:
    yield _metrics.added_to(call, "data")
