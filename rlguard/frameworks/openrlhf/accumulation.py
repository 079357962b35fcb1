"""Micro-batches that DeepSpeed does not add up, in every OpenRLHF trainer."""

from rlguard.frameworks import _zero
from rlguard.frameworks.openrlhf._flags import flag
from rlguard.rules import lost_gradient
from rlguard.runtime.call import Call
from rlguard.runtime.guard import RUN, Steps, guard, instance


@guard(
    "openrlhf.utils.deepspeed.deepspeed:DeepspeedStrategy.backward",
    rules=[lost_gradient.RULE],
    reads=["model"],
    run_of=instance,
)
def backward(call: Call) -> Steps:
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
