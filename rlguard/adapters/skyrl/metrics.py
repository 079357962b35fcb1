"""Adds the counts to what SkyRL hands to its logger."""

from rlguard.adapters import _metrics
from rlguard.adapters.skyrl._layout import both
from rlguard.patch.guard import Call, HookBody, guard


@guard(*both("utils.tracking:Tracking.log"), reads=["data"])
def log(call: Call) -> HookBody:
    yield _metrics.added_to(call, "data")
