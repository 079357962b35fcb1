"""Micro-batches that DeepSpeed does not add up, under any trainer that runs on accelerate."""

from rlguard.adapters import _callers
from rlguard.adapters.deepspeed import _zero
from rlguard.patch.call import Call
from rlguard.patch.guard import NOT_OURS, RUN, HookBody, guard, instance
from rlguard.rules.learning import lost_gradient


@guard(
    "deepspeed.runtime.engine:DeepSpeedEngine.backward",
    rules=[lost_gradient.RULE],
    run_of=instance,
)
def backward(call: Call) -> HookBody:
    if not _callers.derives_from(_callers.nearest_self(call), "accelerate"):
        yield NOT_OURS
    if pending := _zero.Pending(call.instance):
        yield RUN
        yield pending.check(_zero.EARLY_BOUNDARY, "use ZeRO-3")
