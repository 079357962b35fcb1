"""Sees what a user's function returns to the framework, for the length of one call."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

_swapped: dict[tuple[int, str], object] = {}


@contextlib.contextmanager
def swapped(owner: object, name: str, value: object) -> Iterator[None]:
    """Does nothing while another thread has the attribute swapped, which would restore in the wrong order."""
    if _swapped.setdefault((id(owner), name), value) is not value:
        yield
        return
    original = getattr(owner, name)
    try:
        setattr(owner, name, value)
        yield
    finally:
        if getattr(owner, name) is value:
            setattr(owner, name, original)
        del _swapped[id(owner), name]


def spy(function: Callable[..., Any], note: Callable[[Any], object]) -> Any:
    """A proxy, so that the framework still sees the function's name, type and attributes."""
    import wrapt

    def observe(wrapped: Callable[..., Any], _: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = wrapped(*args, **kwargs)
        if inspect.iscoroutine(result):
            return observe_later(result)
        note(result)
        return result

    async def observe_later(pending: Any) -> Any:
        result = await pending
        note(result)
        return result

    return wrapt.FunctionWrapper(function, observe)
