"""How a guard is declared.

A guard has one or more hooks. A hook is a generator function that receives the Call. It yields what it finds (or None),
and once RUN or ATTEMPT at the point where the original is to run. An adapter is a guard that yields events.
"""

import enum
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from rlguard.core.checks import Remedies
from rlguard.events import Event
from rlguard.patch.call import Call
from rlguard.patch.targets import Target
from rlguard.rules.base import Fault, Rule
from rlguard.rules.repairs import Repair


class Proceed(enum.Enum):
    RUN = "the hook continues only if the original returns"
    ATTEMPT = "the hook continues even if it raises, with call.error set"
    NOT_OURS = "as the first step: the call is not this framework's, so the hook ends and no inner hook runs within it"


RUN, ATTEMPT, NOT_OURS = Proceed
LOOK = object()
"""From a glance at a result: the hook is needed after all."""


@dataclass(slots=True)
class Emit:
    event: Event
    remedies: Remedies = field(default_factory=dict)


@dataclass(frozen=True)
class Unwatched:
    """A trainer is running, and rlguard cannot see all that it should of it."""

    trainer: type
    reason: str


HookBody: TypeAlias = Generator[Fault | Emit | Unwatched | Repair | Proceed | None, bool, None]
"""Yielding a fault or an event evaluates to whether a repair was applied.

Only a guard that has no rules may yield a bare Repair. That is how the settings reach other processes.
"""

HookFunction = Callable[[Call], HookBody]


@dataclass(eq=False)
class Hook:
    body: HookFunction
    targets: tuple[Target, ...]
    rules: Sequence[Rule] = ()
    emits: Sequence[type[Event]] = ()
    supplies: Sequence[str] = ()
    """Of the fields that some check `needs`, those that its events have."""
    reads: Sequence[str] = ()
    """The parameters that the target must have."""
    local_names: Sequence[str] = ()
    """The local variables that it must have, because they are read from its frame."""
    subclasses: bool = False
    """Run around a subclass's override of the method instead, where there is one."""
    inner: bool = False
    """Run only within a call at another of the guard's hooks."""
    sees_stops: bool = False
    """After ATTEMPT, go on also if the exception is a GuardError."""
    fast_path: Callable[[tuple[Any, ...], Any], object] | None = None
    """A glance at the positional arguments and the outer call, for a hot path. If true, only a crash runs the hook.

    If it gives a function, that is handed the result, and may answer LOOK.
    """
    needs_memory: str = ""
    """Run only on an object for which the guard remembers something under this key."""
    run_of: Callable[[Call], object] | None = None
    """The trainer or dataset whose run this call belongs to. An inner hook belongs to that of its outer call."""
    users_code: Callable[[Call], str] | None = None
    """The user's own code that comes after this call. Asked only if there is a fault, and no crash."""
    source: Callable[[Call, int], Mapping[str, Any] | None] | None = None
    """For the evidence: the columns of one of its faults' rows. A fault that names no row has the row 0."""

    def __post_init__(self) -> None:
        self.name = f"{self.body.__module__.removeprefix('rlguard.adapters.')}.{self.body.__name__}"


class Guard:
    """Its hooks share their memory, and are switched off or stand down together."""

    def __init__(self) -> None:
        self.hooks: list[Hook] = []

    def also(self, *targets: str | Target, **options: Any) -> Callable[[HookFunction], HookFunction]:
        """Adds a hook. The options are the fields of Hook."""

        def declare(body: HookFunction) -> HookFunction:
            resolved = tuple(Target(target) if isinstance(target, str) else target for target in targets)
            self.hooks.append(Hook(body, resolved, **options))
            return body

        return declare


def guard(*targets: str | Target, **options: Any) -> Callable[[HookFunction], Guard]:
    def declare(body: HookFunction) -> Guard:
        declared = Guard()
        declared.also(*targets, **options)(body)
        return declared

    return declare


def instance(call: Call) -> object:
    """For `run_of`."""
    return call.instance
