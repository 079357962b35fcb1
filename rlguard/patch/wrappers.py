"""The wrappers around a function: rlguard's, and other people's."""

from types import FunctionType
from typing import Any

_DEEPEST = 100
"""A mock has a `__wrapped__` at any depth."""


def of(function: Any) -> list[Any]:
    """The function and what it wraps, from the outside in."""
    found: list[Any] = []
    while function is not None and len(found) < _DEEPEST:
        found.append(getattr(function, "__func__", function))
        function = getattr(found[-1], "__wrapped__", None)
    return found


def home(layer: Any) -> str:
    """The module whose code this is. `__module__` would not do, because functools.wraps copies it."""
    return str(layer.__globals__.get("__name__", "")) if type(layer) is FunctionType else ""


def is_ours(layer: Any) -> bool:
    return home(layer) in ("rlguard.patch.patching", "rlguard.patch.actors")
