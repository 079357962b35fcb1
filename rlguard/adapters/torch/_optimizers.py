"""Tells a library's optimizer from the user's, which may mend a gradient that is not finite."""

from collections.abc import Sequence
from typing import Any

from rlguard.adapters import _callers

_LIBRARIES = (
    "accelerate",
    "apex",
    "bitsandbytes",
    "deepspeed",
    "galore_torch",
    "optimi",
    "schedulefree",
    "torch",
    "torchao",
    "transformers",
)


def users_code(optimizers: Sequence[Any]) -> str:
    """Return 'optimizer' if any of them has a class, a patch or a hook of the user's."""
    from torch.optim.optimizer import _global_optimizer_pre_hooks

    known = all(
        _callers.defined_in(each.step, *_LIBRARIES) and not getattr(each, "_optimizer_step_pre_hooks", None)
        for each in optimizers
    )
    hooks = _global_optimizer_pre_hooks.values()
    return "" if known and all(_callers.defined_in(hook, "rlguard", "torch") for hook in hooks) else "optimizer"
