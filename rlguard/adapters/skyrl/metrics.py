"""Adds the counts to what SkyRL hands to its logger, and takes two curves from there."""

from rlguard.adapters import _metrics
from rlguard.adapters.skyrl._layout import both
from rlguard.patch.guard import Call, HookBody, guard
from rlguard.rules import curves

_KEYS = {curves.ENTROPY: "policy/policy_entropy", curves.LOSS: "policy/policy_loss"}


@guard(*both("utils.tracking:Tracking.log"), reads=["data", "step"])
def log(call: Call) -> HookBody:
    _metrics.note_curves(call, "data", call["step"], _KEYS)
    yield _metrics.added_to(call, "data")
