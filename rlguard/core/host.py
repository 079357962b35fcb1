"""What the runtime asks about a framework as a whole. A framework's package may declare one Host."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from rlguard.core import signals
from rlguard.output import log


class Peers:
    """The other ranks of the job. These are the answers for a process that has none."""

    def rank(self) -> int | None:
        return None

    def size(self) -> int:
        return 1

    def join(self) -> None:
        """Let the other ranks know that this one is guarded. Nobody waits."""

    def speaks(self, about: str, rank_0_first: bool = True) -> bool:
        """True on just one of the ranks that ask about the same thing. They may wait a little for rank 0 to ask."""
        return True

    def agree(self, on: str, patience: float) -> bool:
        """Whether every rank asks this same question within `patience` seconds. All that ask get one answer."""
        return True

    def add_up(self, about: str, numbers: Sequence[int], patience: float) -> tuple[list[int], bool]:
        """The sums over the ranks, and whether all gave theirs in time. All that ask get one answer."""
        return list(numbers), True

    def share(self, topic: str, note: object) -> None:
        """Replaces this rank's earlier note on the topic. Nobody waits."""

    def shared(self, topic: str) -> list[Any]:
        """On rank 0, the latest note of each rank that has shared one."""
        return []


class Board(Protocol):
    """Notes that the parts of one job leave for each other, where it has no one trainer object."""

    def put(self, topic: str, note: object) -> None: ...

    def get(self, topic: str) -> Any:
        """The latest note, or None."""

    def under(self, prefix: str) -> list[Any]:
        """The latest note on each topic that starts with `prefix/`."""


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

    def notice(self, text: str) -> None:
        """For what each of the job's processes may run into. One of them says it."""
        try:
            if not self.peers.speaks(text) or (self.board and self.board.get(text)):
                return
            if self.board:
                self.board.put(text, True)
        except Exception as error:  # twice is better than never
            signals.pass_on(error)
        log.notice(text)
