"""Knows which of a model's tensors a PEFT adapter's files hold, and under which names."""

import re
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from rlguard.adapters.torch import _inventory
from rlguard.adapters.torch._inventory import Live
from rlguard.core import signals


def holder_in(model: Any) -> Any:
    """Return the outermost module that has adapters, or None."""
    from torch.nn import Module

    modules = model.modules() if isinstance(model, Module) else ()
    return next((each for each in modules if vars(each).get("peft_config") or "_peft_config" in vars(each)), None)


def configs_of(model: Any) -> dict[str, Any]:
    return dict(getattr(holder_in(model), "peft_config", None) or {})


def owner_of(each: Live, adapters: Sequence[str]) -> str:
    """Return the name of the adapter to which the tensor belongs, or '' for one beside them."""
    return next((part for name in each.names for part in reversed(name.split(".")) if part in adapters), "")


def key_for(adapter: str) -> Callable[[str], str]:
    """Return a function that gives a tensor the same key in the model and in that adapter's file."""
    inner = {adapter, "modules_to_save", "base_layer", "token_adapter"}

    def key(name: str) -> str:
        name = re.sub(r"^.*?base_model\.(model\.)?", "", _inventory.plain(name), count=1)
        return ".".join(part for part in name.split(".") if part not in inner).removesuffix(".weight")

    return key


def will_be_lost(model: Any, live: Sequence[Live]) -> list[Live]:
    """Return the trained tensors that no adapter's file will hold. PEFT itself is asked, with empty tensors."""
    configs, holder = configs_of(model), holder_in(model)
    beside = [each for each in live if each.is_trained and not owner_of(each, list(configs))]
    # For prompt learning, the question would run the model. For tensor parallelism it would start a collective.
    is_risky = any(each.is_prompt_learning for each in configs.values()) or getattr(holder, "_tp_size", None)
    if not beside or is_risky:
        return []
    import peft
    import torch

    key, saved = key_for(""), set()
    stand_ins = {_inventory.plain(name): torch.empty(0) for each in live for name in each.names}
    with warnings.catch_warnings(), signals.suppress(Exception):  # then the first save shows it
        warnings.simplefilter("ignore")
        for adapter in configs:
            saved |= set(map(key, peft.get_peft_model_state_dict(holder, stand_ins, adapter)))
        return [each for each in beside if saved.isdisjoint(map(key, each.names))]
    return []
