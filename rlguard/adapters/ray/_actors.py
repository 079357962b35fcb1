"""Wraps the methods of a class that `@ray.remote` has decorated.

The decorator makes a subclass that holds its own copy of every method, and an actor is an instance of that. A wrapper
runs only if it is on that subclass, which reaches the worker by value, with all that its methods refer to.
"""

import functools
import inspect
import pickle
import sys
from collections.abc import Callable
from typing import Any

from rlguard.patch.host import Classes, Function


class ActorClasses(Classes):
    def behind(self, found: object) -> object:
        return getattr(getattr(found, "__dict__", {}).get("__ray_metadata__"), "modified_class", found)

    def wrapped(self, owner: object, original: Function, wrap: Callable[[Function], Function]) -> Function:
        return _portable(original, wrap) if "__ray_actor_class__" in vars(owner) else wrap(original)


def _portable(original: Function, wrap: Callable[[Function], Function]) -> Function:
    """Return `wrap(original)` in a form that also loads in a worker that lacks rlguard."""
    wrapper = _Wrapper(original, wrap)

    def method(*args: Any, **kwargs: Any) -> Any:
        return wrapper(*args, **kwargs)

    async def async_method(*args: Any, **kwargs: Any) -> Any:
        return await wrapper(*args, **kwargs)

    sent = functools.wraps(wrapper.function)(async_method if inspect.iscoroutinefunction(original) else method)
    vars(sent)["__wrapped__"] = original
    return sent


class _Wrapper:
    def __init__(self, original: Function, wrap: Callable[[Function], Function]) -> None:
        self.function = wrap(original)
        self._recipe = original, wrap

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        # Nested, so that it is pickled by value.
        def arrive(original: Function, packed: bytes) -> Any:
            try:
                return pickle.loads(packed)(original)
            except Exception as error:
                reason = f"rlguard does not load there ({type(error).__name__})"
                print(f"rlguard: {original.__qualname__} runs unguarded in this worker: {reason}", file=sys.stderr)
                return original

        original, wrap = self._recipe
        return arrive, (original, pickle.dumps(wrap))
