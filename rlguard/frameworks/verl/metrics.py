"""The counts, in what verl hands to its loggers."""

from rlguard.frameworks import _metrics
from rlguard.runtime.call import Call
from rlguard.runtime.guard import Steps, guard


@guard("verl.utils.tracking:Tracking.log", reads=["data"])
def log(call: Call) -> Steps:
    yield _metrics.added_to(call, "data")
