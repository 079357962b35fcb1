"""Takes apart the wrappers around a function: rlguard's, and other people's."""

from types import CodeType, FunctionType
from typing import Any

HOOK = "_rlguard_hook"
_DEEPEST = 100
"""A mock has a `__wrapped__` at any depth."""


def of(function: Any) -> list[Any]:
    """Return the function and what it wraps, from the outside in."""
    found: list[Any] = []
    while function is not None and len(found) < _DEEPEST:
        found.append(getattr(function, "__func__", function))
        function = getattr(found[-1], "__wrapped__", None)
    return found


def home(layer: Any) -> str:
    """Return the module whose code this is. `__module__` would not do, because functools.wraps copies it."""
    return str(layer.__globals__.get("__name__", "")) if type(layer) is FunctionType else ""


def hook_of(layer: Any) -> str:
    """Return the name of the hook that this wrapper runs, or ''. Another's wrapper may have copied that attribute."""
    return str(vars(layer).get(HOOK, "")) if home(layer).startswith("rlguard.") else ""


def is_ours(layer: Any) -> bool:
    return bool(hook_of(layer))


def code_in(code: CodeType) -> list[CodeType]:
    """Return this code, and that of the functions which it defines."""
    return [code, *(inner for each in code.co_consts if isinstance(each, CodeType) for inner in code_in(each))]
