"""Tells who has called a guarded function, and whose code a method is."""

import itertools
from types import FrameType

from rlguard.patch import wrappers
from rlguard.patch.call import Call

DECORATORS = ("rlguard", "torch", "contextlib", "ray")
"""The packages whose wrappers leave a method's meaning alone."""


def nearest(call: Call) -> FrameType | None:
    return next(call.callers(), None)


def nearest_self(call: Call) -> object:
    frame = nearest(call)
    return frame.f_locals.get("self") if frame else None


def describe(frame: FrameType | None) -> str:
    if frame is None:
        return "an unknown caller"
    return f"{frame.f_globals.get('__name__', '?')}.{frame.f_code.co_name}, line {frame.f_lineno}"


def derives_from(instance: object, *packages: str) -> bool:
    return any(cls.__module__.partition(".")[0] in packages for cls in type(instance).__mro__)


def defined_in(method: object, *packages: str) -> bool:
    """Return whether a method is the framework's own, and no override or patch whose behaviour is unknown."""
    homes = [wrappers.home(layer).partition(".")[0] for layer in wrappers.of(method)]
    return bool(homes) and homes[-1] in packages and all(home in packages or home in DECORATORS for home in homes)


def has_last_word(call: Call) -> bool:
    """Return False if the method's result goes on through a mixin or a patch that rlguard has not wrapped."""
    method = getattr(call.instance, call.target.function_name)
    harmless = itertools.takewhile(
        lambda layer: wrappers.home(layer).partition(".")[0] in DECORATORS, wrappers.of(method)
    )
    return any(getattr(layer, "__wrapped__", None) is call.wrapped for layer in harmless)


def first_override(owner: object, names: tuple[str, ...], *packages: str) -> str:
    """Return the first of these methods that the user has replaced, or ''."""
    return next(
        (name for name in names if hasattr(owner, name) and not defined_in(getattr(owner, name), *packages)), ""
    )
