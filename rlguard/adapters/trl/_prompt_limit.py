"""Finds the limit to which older releases of GRPO and RLOO cut a prompt."""

from typing import Any

from rlguard.adapters.trl._generation_batch import GENERATE
from rlguard.patch import wrappers

SETTING = "max_prompt_length"


def of(trainer: Any) -> int | None:
    return getattr(trainer, SETTING, None) if is_used_by(type(trainer)) else None


def is_used_by(trainer: type) -> bool:
    """Some releases keep the setting after they have ceased to cut."""
    methods = (vars(cls).get(name) for cls in trainer.__mro__ for name in (GENERATE, "_generate_single_turn"))
    codes = (layer.__code__ for method in methods for layer in wrappers.of(method) if hasattr(layer, "__code__"))
    return any(SETTING in code.co_names for code in codes)
