"""How a guard is declared.

A guard is a generator function that receives the Call. It yields faults (or None for "nothing wrong"),
and once RUN or ATTEMPT at the point where the original is to run.
"""

import enum
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

from rlguard.rules.base import Fault, Rule

if TYPE_CHECKING:
    from rlguard.runtime.call import Call


class Proceed(enum.Enum):
    RUN = "the guard continues only if the original returns"
    ATTEMPT = "the guard continues even if it raises, with call.error set"


RUN, ATTEMPT = Proceed.RUN, Proceed.ATTEMPT

Steps: TypeAlias = Generator[Fault | Proceed | None, bool, None]
"""Yielding a fault evaluates to whether its repair was applied."""


@dataclass(frozen=True)
class Target:
    path: str
    """module:function or module:Class.method"""
    since: str | None = "0"
    """From this release on, a missing target is a warning. None: only some releases have it.

    It never decides whether to attach.
    """
    framework: str = ""
    """The package that the guard serves, where the target lives in another."""

    @property
    def module(self) -> str:
        return self.path.partition(":")[0]

    @property
    def attribute(self) -> str:
        return self.path.partition(":")[2]

    @property
    def package(self) -> str:
        return self.framework or self.module.partition(".")[0]


@dataclass(frozen=True)
class Guard:
    check: "Callable[[Call], Steps]"
    targets: tuple[Target, ...]
    rules: tuple[Rule, ...]
    reads: tuple[str, ...]
    """The parameters that the target must have."""
    subclasses: bool
    """Run around a subclass's override of the method instead, where there is one."""

    @property
    def name(self) -> str:
        return f"{self.check.__module__.removeprefix('rlguard.guards.')}.{self.check.__name__}"


def guard(
    *targets: str | Target, rules: Sequence[Rule], reads: Sequence[str] = (), subclasses: bool = False
) -> "Callable[[Callable[[Call], Steps]], Guard]":
    def declare(check: "Callable[[Call], Steps]") -> Guard:
        resolved = tuple(Target(target) if isinstance(target, str) else target for target in targets)
        return Guard(check, resolved, tuple(rules), tuple(reads), subclasses)

    return declare
