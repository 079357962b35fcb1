"""A Host says what holds for all the guards of one package. An adapter's folder may declare one."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from rlguard.core.channel import Channel

Function = Callable[..., Any]


@dataclass(frozen=True)
class Copies:
    """Says how to find classes that copy a guarded class's source instead of inheriting from it."""

    base: str
    """The module:Class from which both derive."""
    original_of: Callable[[type], str | None]
    """Gives the name of the class that this one is a copy of."""


class Classes:
    """Says how a method is wrapped. Ray's layer extends this to classes that are sent to other processes."""

    def behind(self, found: object) -> object:
        """Return the class that a module holds under a target's name."""
        return found

    def wrapped(self, owner: object, original: Function, wrap: Callable[[Function], Function]) -> Function:
        return wrap(original)


@dataclass(frozen=True)
class Host:
    channel: Channel = field(default_factory=Channel)
    copies: Copies | None = None
    classes: Classes = field(default_factory=Classes)
