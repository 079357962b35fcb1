"""The counts, in what SkyRL hands to its logger."""

from rlguard.adapters import _metrics
from rlguard.adapters.skyrl._layout import both
from rlguard.patch.call import Call
from rlguard.patch.guard import HookBody, guard


@guard(*both("utils.tracking:Tracking.log"), reads=["data"])
def log(call: Call) -> HookBody:
    yield _metrics.added_to(call, "data")
