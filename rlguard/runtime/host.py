"""What the runtime asks about a framework as a whole. A framework's package may declare one Host."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol


class Peers:
    """The other ranks of the job. These are the answers for a process that has none."""

    def rank(self) -> int | None:
        return None

    def speaks(self, about: str) -> bool:
        """True on just one of the ranks that ask about the same thing."""
        return True

    def agree(self, on: str, patience: float) -> bool:
        """Whether every rank asks this same question within `patience` seconds. All that ask get one answer."""
        return True

    def add_up(self, about: str, numbers: Sequence[int], patience: float) -> tuple[list[int], bool]:
        """The sums over the ranks, and whether all gave theirs in time. All that ask get one answer."""
        return list(numbers), True


class Board(Protocol):
    """Notes that the parts of one job leave for each other, where it has no one trainer object."""

    def put(self, topic: str, note: object) -> None: ...

    def get(self, topic: str) -> Any:
        """The latest note, or None."""


@dataclass(frozen=True)
class Copies:
    """How to find classes that copy a guarded class's source instead of inheriting from it."""

    base: str
    """module:Class, from which both derive."""
    original_of: Callable[[type], str | None]
    """The name of the class that this one is a copy of."""


@dataclass(frozen=True)
class Host:
    peers: Peers = Peers()  # noqa: RUF009 (it has no state)
    copies: Copies | None = None
    board: Board | None = None
