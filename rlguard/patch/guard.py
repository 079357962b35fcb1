"""Says how a guard is declared.

A guard has one or more hooks. A hook is a function that receives the Call. It can feed events to the call's run with
`call.emit`, and yield the faults that it finds (or None). To see the outcome, it yields RUN or ATTEMPT at the point
where the original is to run. An adapter is a guard that only emits events.

This module has all the names that a guard needs, `Call` and `Target` included.
"""

import enum
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from rlguard.events import Event
from rlguard.patch.call import Call as Call
from rlguard.patch.targets import Target as Target
from rlguard.rules.base import Fault, Rule
from rlguard.rules.repairs import Repair


class Proceed(enum.Enum):
    RUN = "the hook continues only if the original returns"
    ATTEMPT = "the hook continues even if it raises, with call.error set"
    NOT_OURS = "as the first step: the call is not this framework's, so the hook ends and no inner hook runs within it"


RUN, ATTEMPT, NOT_OURS = Proceed
LOOK = object()
"""From a glance at a result: the hook is needed after all."""


HookBody: TypeAlias = Generator[Fault | Repair | Proceed | None, bool, None]
"""Yielding a fault evaluates to whether a repair was applied.

Only a guard that has no rules may yield a bare Repair. That is how the settings reach other processes.
"""

HookFunction = Callable[[Call], HookBody | None]


@dataclass(eq=False, slots=True)
class Hook:
    body: HookFunction
    targets: tuple[Target, ...]
    rules: Sequence[Rule] = ()
    emits: Sequence[type[Event]] = ()
    reads: Sequence[str] = ()
    """The parameters that the target must have."""
    local_names: Sequence[str] = ()
    """The local variables that it must have, because they are read from its frame."""
    subclasses: bool = False
    """Run around a subclass's override of the method instead, where there is one."""
    inner: bool = False
    """Run only within a call at another of the guard's hooks."""
    is_needed: bool = False
    """Its guard also runs while all its rules are off."""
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
    name: str = field(init=False)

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


def frame_of(*targets: str | Target, local_names: Sequence[str], **options: Any) -> Guard:
    """Declare variables that a hook can do without, or reads from a function that it does not wrap.

    A rename upstream then shows as a guard that has failed. `rules=` or `emits=` says what they serve.
    """
    declared = guard(*targets, local_names=local_names, **options)(only_declares)
    declared.hooks[0].name = f"variables {' '.join(local_names)}"
    return declared


def only_declares(call: Call) -> None:
    """Stand for a hook that is never attached."""


def guard(*targets: str | Target, **options: Any) -> Callable[[HookFunction], Guard]:
    def declare(body: HookFunction) -> Guard:
        declared = Guard()
        declared.also(*targets, **options)(body)
        return declared

    return declare


def instance(call: Call) -> object:
    """Serve as `run_of` for a method whose own object is the trainer or the dataset."""
    return call.instance
