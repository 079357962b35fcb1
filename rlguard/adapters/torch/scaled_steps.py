"""Follows a GradScaler in a hand-written loop. It leaves the optimizer's step out when the gradient overflows."""

from rlguard.adapters.torch import _own_optimizer
from rlguard.events import Step, Weights
from rlguard.patch.guard import NOT_OURS, RUN, Call, HookBody, Target, guard


@guard(
    Target("torch.amp.grad_scaler:GradScaler.step", since="2.3"),
    Target("torch.cuda.amp.grad_scaler:GradScaler.step", through="2.2.2"),
    emits=[Step, Weights],
    reads=["optimizer"],
)
def scaler_step(call: Call) -> HookBody:
    watch = _own_optimizer.watch_of(call["optimizer"])
    if watch is None or not call.instance.is_enabled():
        yield NOT_OURS
        return
    with watch.under_a_scaler():
        yield RUN
