"""Keeps values beside a user's objects, without touching those objects or keeping them alive."""

import weakref
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class Owned(Generic[T]):
    """It holds one value for each owner, and drops the value when the owner goes.

    An owner goes by its id, because hashing or comparing it would run the user's code.
    """

    def __init__(self) -> None:
        self._values: dict[int, T] = {}

    def get(self, owner: object) -> T | None:
        return self._values.get(id(owner))

    def set(self, owner: object, value: T) -> None:
        if id(owner) not in self._values:
            weakref.finalize(owner, self._values.pop, id(owner), None).atexit = False
        self._values[id(owner)] = value

    def of(self, owner: object, make: Callable[[], T]) -> T:
        """Return the owner's value, which is made at the first call."""
        if (value := self._values.get(id(owner))) is None:
            weakref.finalize(owner, self._values.pop, id(owner), None).atexit = False
            value = self._values.setdefault(id(owner), make())
        return value

    def clear(self) -> None:
        self._values.clear()


def can_own(candidate: object) -> bool:
    """Return whether Python can tell of this object's end. It cannot for None or a plain list."""
    return type(candidate).__weakrefoffset__ != 0
