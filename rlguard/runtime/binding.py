"""One guard on one target: its state in this process."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any, Literal

from rlguard.rules.base import Fault
from rlguard.runtime import agent, log, patching, policy, record, releases
from rlguard.runtime.errors import GuardError
from rlguard.runtime.guard import Guard, Target

State = Literal["waiting", "active", "skipped", "failed"]

_LATE = "installed late: a reference that an object stored before install() is not guarded"


@dataclass(frozen=True)
class GuardStatus:
    target: str
    rules: tuple[str, ...]
    state: State
    reason: str
    calls: int


class Binding:
    def __init__(self, guard: Guard, target: Target) -> None:
        self.guard = guard
        self.check = guard.check
        self.target = target
        self.name = f"{guard.name}@{target.path}"
        self.state: State = "waiting"
        self.reason = f"{target.module} has not been imported"
        self.calls = record.Tally(self._record, growth=2)
        self.memory: dict[str, Any] = {}
        """For a guard that must remember something between calls."""
        self._broken = False

    def __reduce__(self) -> tuple[Any, ...]:
        from rlguard.runtime import registry

        return registry.find, (self.target.package, self.name)

    @property
    def on(self) -> bool:
        return agent.settings is not None and not self._broken

    @functools.cached_property
    def place(self) -> str:
        return f"{releases.label(self.target.package)}, {self.target.attribute.removesuffix('.__init__')}"

    def status(self) -> GuardStatus:
        rules = tuple(rule.name for rule in self.guard.rules)
        if agent.settings is None:
            return GuardStatus(self.target.path, rules, "skipped", "rlguard is off", self.calls.count)
        agent.watch.catch_up()
        return GuardStatus(self.target.path, rules, self.state, self.reason, self.calls.count)

    def attach(self, module: ModuleType, late: bool) -> None:
        if self._broken:
            return
        try:
            if patching.patch(module, self):
                self._become("active", _LATE if late else "")
            elif self.state != "active":
                self._become("skipped", "the same function is guarded under another name")
        except patching.TargetMissing as missing:
            self._missing(self.target.path, str(missing))
        except Exception as error:
            self.stand_down(error)

    def module_is_missing(self) -> None:
        # A package with no metadata may be somebody's own folder that only shares the framework's name.
        if releases.version(self.target.package) is None:
            self._become("skipped", f"there is no module {self.target.module}")
        else:
            self._missing(self.target.module, f"there is no module {self.target.module}")

    def stand_down(self, error: Exception) -> None:
        self._broken = True
        self._become("failed", log.describe_bug(error))
        log.notice(f"the guard on {self.target.path} stands down and the run goes on without it: {self.reason}")

    def judge_later(self, find: Callable[[], Fault | None]) -> bool:
        """Judge a fault that shows after the guarded call has returned, as in a stream. True if repaired."""
        if not self.on:
            return False
        try:
            fault = find()
            return fault is not None and policy.judge(fault, self.place)
        except GuardError:
            raise
        except Exception as error:
            self.stand_down(error)
            return False

    def reset(self) -> None:
        self.calls.restart()
        self.memory.clear()
        if self._broken:
            self._broken = False
            self.state, self.reason = "active", ""

    def _missing(self, what: str, reason: str) -> None:
        since, package = self.target.since, self.target.package
        if since is None or not releases.is_at_least(package, since):
            self._become("skipped", f"not in this release: {reason}")
            return
        self._become("failed", reason)
        # Worded alike for all the guards that it affects, so that it is said once.
        log.notice(
            f"cannot guard {what} in {releases.label(package)}: {reason}. "
            "The run goes on without those checks; see `rlguard doctor`."
        )

    def _become(self, state: State, reason: str) -> None:
        if (state, reason) != (self.state, self.reason):
            self.state, self.reason = state, reason
            self._record(self.calls.count)

    def _record(self, calls: int) -> None:
        record.write(
            "guard",
            id=self.name,
            target=self.target.path,
            rules=[rule.name for rule in self.guard.rules],
            state=self.state,
            reason=self.reason,
            calls=calls,
        )
