"""Micro-batches that DeepSpeed does not add up, under any trainer that runs on accelerate."""

from rlguard.frameworks import _callers, _zero
from rlguard.rules import lost_gradient
from rlguard.runtime.call import Call
from rlguard.runtime.guard import NOT_OURS, RUN, Steps, guard, instance
from rlguard.runtime.targets import Target


@guard(
    Target("deepspeed.runtime.engine:DeepSpeedEngine.backward", None, "trl"),
    rules=[lost_gradient.RULE],
    run_of=instance,
)
def backward(call: Call) -> Steps:
    if not _callers.derives_from(_callers.nearest_self(call), "accelerate"):
        yield NOT_OURS
    if pending := _zero.Pending(call.instance):
        yield RUN
        yield pending.check(_zero.EARLY_BOUNDARY, "use ZeRO-3")
