"""Tells a library's optimizer from the user's, which may mend a gradient that is not finite."""

from typing import Any

from rlguard.adapters import _callers
from rlguard.adapters.torch import _weights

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


def users_code(wrapper: Any) -> str:
    """Return 'optimizer' if a class, patch or hook of the user's lies between the wrapper and the update."""
    from torch.optim.optimizer import _global_optimizer_pre_hooks

    known = all(
        _callers.defined_in(each.step, *_LIBRARIES) and not getattr(each, "_optimizer_step_pre_hooks", None)
        for each in _weights.layers(wrapper)[1:]
    )
    hooks = _global_optimizer_pre_hooks.values()
    return "" if known and all(_callers.defined_in(hook, "rlguard", "torch") for hook in hooks) else "optimizer"
