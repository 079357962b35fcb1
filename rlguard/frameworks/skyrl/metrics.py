"""The counts, in what SkyRL hands to its logger."""

from rlguard.frameworks import _metrics
from rlguard.frameworks.skyrl._layout import both
from rlguard.runtime.call import Call
from rlguard.runtime.guard import Steps, guard


@guard(*both("utils.tracking:Tracking.log"), reads=["data"])
def log(call: Call) -> Steps:
    yield _metrics.added_to(call, "data")
