"""Keeps a guard's state in this process: as a whole, and for each hook on each target."""

import functools
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Literal

from rlguard.core import checks, settings, signals
from rlguard.core.owned import Owned
from rlguard.events import FieldFailed
from rlguard.output import log, record
from rlguard.patch import releases
from rlguard.patch.call import Call
from rlguard.patch.guard import Guard, Hook
from rlguard.patch.host import Host
from rlguard.patch.targets import Target

State = Literal["waiting", "active", "skipped", "failed"]


@dataclass(frozen=True)
class GuardStatus:
    target: str
    rules: tuple[str, ...]
    state: State
    reason: str
    calls: int


class Unit:
    """A guard at work for one package."""

    __slots__ = ("__dict__", "__weakref__", "memories", "on_under", "under_way")  # every call reads these

    def __init__(self, guard: Guard, package: str, host: Host) -> None:
        self.host = host
        self.memories: Owned[dict[str, Any]] = Owned()
        self.overridden: dict[Hook, set[int]] = {hook: set() for hook in guard.hooks}
        """The objects whose subclass's override is being guarded right now."""
        self.bindings = [
            Binding(self, hook, target) for hook in guard.hooks for target in hook.targets if target.package == package
        ]
        self.rules = tuple(dict.fromkeys(rule for binding in self.bindings for rule in binding.rules))
        self.emits = {event for hook in guard.hooks for event in hook.emits}
        declared = (rule.part for hook in guard.hooks for rule in hook.rules)
        self.parts = sorted({*declared, *(part for event in self.emits for part in event().parts)})
        """The parts of a run that it helps to watch."""
        self._is_needed = not self.rules or any(hook.is_needed for hook in guard.hooks)
        self.failure = ""
        self.on_under: settings.Settings | None = None
        """The settings under which it was last found to be on, which spares a healthy call the question."""
        self.nests = len(guard.hooks) > 1
        self.under_way: ContextVar[Call | None] = ContextVar(guard.hooks[0].name, default=None)

    def is_on(self) -> bool:
        active = settings.active
        if active is None or self.failure:
            return False
        needed = self._is_needed or any(map(active.is_on, self.rules)) or settings.REHEARSAL_FOLDER
        if not needed and not (self.emits and checks.has_other_readers(self.emits, active, self.host.channel)):
            return False
        self.on_under = active
        return True


class Binding:
    """One hook on one target."""

    __slots__ = ("__dict__", "calls", "foreign_calls", "hook", "unit")  # every call reads these

    def __init__(self, unit: Unit, hook: Hook, target: Target) -> None:
        self.unit = unit
        self.hook = hook
        self.target = target
        self.name = f"{hook.name}@{target.path}"
        self.rules = tuple(dict.fromkeys(rule.name for rule in (*hook.rules, *checks.rules_on(hook.emits))))
        """The rules that may judge what it sees."""
        self.state: State = "waiting"
        self.reason = f"{target.module} has not been imported"
        self.calls = record.Tally(self._record, growth=2)
        self.foreign_calls = 0
        self.overridden = unit.overridden[hook]

    @functools.cached_property
    def place(self) -> str:
        return f"{releases.label(self.target.package)}, {self.target.attribute.removesuffix('.__init__')}"

    def status(self) -> GuardStatus:
        state, reason = self.state, self.reason
        if settings.active is None:
            state, reason = "skipped", "rlguard is off"
        elif self.unit.failure and state != "skipped":
            state, reason = "failed", self.unit.failure
        elif state == "active" and not self.unit.is_on():
            state, reason = "skipped", "its rules are all off"
        calls = self.calls.count + self.foreign_calls
        return GuardStatus(self.target.path, self.rules or self.unit.rules, state, reason, calls)

    def become(self, state: State, reason: str) -> None:
        if (state, reason) != (self.state, self.reason):
            self.state, self.reason = state, reason
            self._record(self.calls.count)

    def lacks(self, what: str, reason: str) -> None:
        if not self.target.is_expected:
            self.become("skipped", f"not in this release: {reason}")
            return
        self.become("failed", reason)
        # Worded alike for all the guards that it affects, so that it is said once.
        log.notice(
            f"cannot guard {what} in {releases.label(self.target.home)}: {reason}. "
            "The run goes on without those checks; see `rlguard doctor`."
        )

    def stand_down(self, error: Exception) -> None:
        signals.pass_on(error)
        if self.unit.failure:
            return
        self.unit.failure = log.describe_bug(error.origin if isinstance(error, FieldFailed) else error)
        self.unit.on_under = None
        self._record(self.calls.count, self.unit.failure)
        log.notice(f"the guard on {self.target.path} stands down and the run goes on without it: {self.unit.failure}")

    def restart_counts(self) -> None:
        self.calls.restart()
        self.foreign_calls = 0

    def _record(self, calls: int, failure: str = "") -> None:
        state, reason = ("failed", failure) if failure else (self.state, self.reason)
        record.write(
            "guard",
            id=self.name,
            target=self.target.path,
            rules=[rule.name for rule in self.hook.rules],
            events=[event.__name__ for event in self.hook.emits],
            parts=self.unit.parts,
            state=state,
            reason=reason,
            calls=calls,
        )
