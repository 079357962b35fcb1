"""Micro-batches that DeepSpeed does not add up, in every OpenRLHF trainer."""

from rlguard.adapters.deepspeed import _zero
from rlguard.adapters.openrlhf._flags import flag
from rlguard.patch.call import Call
from rlguard.patch.guard import RUN, HookBody, guard, instance
from rlguard.rules.learning import lost_gradient


@guard(
    "openrlhf.utils.deepspeed.deepspeed:DeepspeedStrategy.backward",
    rules=[lost_gradient.RULE],
    reads=["model"],
    run_of=instance,
)
def backward(call: Call) -> HookBody:
    model = call["model"]
    # An Actor holds its engine, while a critic or a reward model is one.
    pending = _zero.Pending(model if hasattr(type(model), "backward") else getattr(model, "model", None))
    if pending:
        yield RUN
        yield pending.check(*_early_boundary(call))


def _early_boundary(call: Call) -> tuple[str, str]:
    stage_3 = f"use {flag('ds.zero_stage')} 3"
    if getattr(call.instance, "use_dynamic_batch", False):
        dynamic = flag("train.dynamic_batch_enable")
        return f"with {dynamic}, DeepSpeed takes every micro-batch for a step's last", f"{stage_3}, or drop {dynamic}"
    return _zero.EARLY_BOUNDARY, stage_3
