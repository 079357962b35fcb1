"""Drives a hook around the original, acts on what it yields, and contains its errors."""

import dataclasses
import functools
import time
from collections.abc import Callable
from contextvars import Token
from types import TracebackType
from typing import Any

from rlguard.core import coverage, policy, repairing, run, settings, signals
from rlguard.core.errors import GuardError
from rlguard.core.owned import can_own
from rlguard.core.run import NO_REMEDIES, Remedies, Run
from rlguard.events import Dataset, Event, Part
from rlguard.patch import crash_notes, reach
from rlguard.patch.binding import Binding
from rlguard.patch.call import ArgumentMissing, Call, Site
from rlguard.patch.guard import ATTEMPT, NOT_OURS, RUN, HookBody
from rlguard.rules.base import Fault
from rlguard.rules.repairs import Repair

_DONE = object()


class Driver(Call):
    _steps: HookBody | None = None
    _proceed: object = _DONE
    _claimed = _looked = False
    _token: Token[Call | None] | None = None
    _began = 0.0

    def __init__(self, binding: Binding, site: Site, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.notes = {}
        self._binding = binding
        self._site = site
        self._args = args
        self._kwargs = kwargs

    def memory(self, owner: object) -> dict[str, Any]:
        unit = self._binding.unit
        return unit.memories.get(owner) or unit.memories.of(owner if can_own(owner) else unit, dict)

    @property
    def run(self) -> Run:
        hook = self._binding.hook
        if hook.inner and self._outer is not None:
            return self._outer.run
        return self.run_of(hook.run_of and hook.run_of(self))

    def run_of(self, owner: object) -> Run:
        return run.of(owner, self._binding.unit.host.channel)

    @property
    def place(self) -> str:
        return self._binding.place

    def begins(self, trainer: object, *parts: Part, in_this_process: bool = False) -> None:
        reach.guard_replacements(trainer)
        reasons = {part: reach.why_unchecked(trainer, part) for part in parts}
        name = coverage.full_name(type(trainer))
        self.run_of(trainer).coverage.expect(name, reasons, in_this_process=in_this_process)

    def emit(self, event: Event, remedies: Remedies = NO_REMEDIES) -> bool:
        return self.run.emit(event, self.place, remedies, self._seconds())

    def has_seen_enough(self) -> None:
        self._binding.unit.under_way.set(None)

    @property
    def is_guarding(self) -> Callable[[], bool]:
        unit = self._binding.unit
        return lambda: settings.active is not None and not unit.failure

    def emit_later(self, **fields: Any) -> Callable[[], object]:
        return _LateEvent(self._binding, fields, self.run)

    def __enter__(self) -> "Driver":
        binding = self._binding
        hook, unit = binding.hook, binding.unit
        if unit.nests:
            self._outer = unit.under_way.get()
        if hook.subclasses:
            if not self._args or id(self._args[0]) in binding.overridden:
                return self
            self._began = time.monotonic()
        step: Any = _DONE
        try:
            try:
                self._looked, self._steps = True, hook.body(self)
                step = _DONE if self._steps is None else next(self._steps, _DONE)
            finally:
                if step is not NOT_OURS:
                    binding.calls.add()
            if step is NOT_OURS:
                binding.foreign_calls += 1
                self._close()
                if self._outer is not None and not hook.inner:
                    self._token = unit.under_way.set(None)  # or its inner calls would count as the outer call's
                return self
            self._proceed = step if step is ATTEMPT else self._advance(step)
        except Exception as error:
            self._contain(error)
        if hook.subclasses:
            self._claimed = True
            binding.overridden.add(id(self._args[0]))
        if unit.nests and not hook.inner:
            self._token = unit.under_way.set(self)
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> bool:
        if self._claimed:
            self._binding.overridden.discard(id(self._args[0]))
        if self._token is not None:
            self._token.var.set(self._outer)  # reset() fails if a coroutine is closed from another context
        if self._afterwards is not None:
            try:
                self._afterwards(error)
            except Exception as bug:
                self._binding.stand_down(bug)
        if error is None:
            if self._proceed is not _DONE or self._follow_ups:
                self._resume(None)
            return False
        stop = isinstance(error, GuardError)
        if (
            not isinstance(error, Exception)
            or (stop and not self._binding.hook.sees_stops)
            or signals.from_a_handler(error)
        ):
            self._close()
            return False
        if self._proceed is ATTEMPT and self._resume(error) is None:
            return True
        self._close()
        if self._looked and self._binding.rules and not stop:
            crash_notes.annotate(error, self._site.target.attribute, self._site.parameters, self._args, self._kwargs)
        return False

    def _resume(self, error: Exception | None) -> Exception | None:
        """Run the rest of the hook. Returns the original's exception if it still stands."""
        self._error = error
        try:
            for plan in () if error else self._follow_ups:
                repairing.apply(plan(self))
            if self._steps is not None and not self._binding.unit.failure:
                step = next(self._steps, _DONE)
                if step is not _DONE:
                    self._advance(step)
            else:
                self._close()
            return self._error
        except Exception as bug:
            self._contain(bug)
            return self._error
        finally:
            self._error = None  # the traceback leads back to this object, and holds the batch

    def _advance(self, step: Any) -> Any:
        """Act on each step from this one on. Returns RUN or ATTEMPT, or _DONE once the hook has ended."""
        while step is not RUN and step is not ATTEMPT and step is not _DONE:
            assert self._steps is not None
            repaired = step is not None and self._act(step)
            try:
                step = self._steps.send(repaired)
            except StopIteration:
                return _DONE
        return step

    def _act(self, step: Fault | Repair) -> bool:
        hook = self._binding.hook
        if isinstance(step, Repair):
            if hook.rules or hook.emits:
                raise TypeError("a check can change the call only through the repair of a fault")
            repairing.apply(step.plan())
            return True
        if hook.users_code and not step.users_code and self._error is None:
            step.users_code = hook.users_code(self)
        source = functools.partial(hook.source, self) if hook.source else None
        return policy.judge(step, policy.Scene(self.place, self.run, None, self._seconds(), source))

    def _seconds(self) -> float:
        return time.monotonic() - self._began if self._began else 0.0

    def _contain(self, error: Exception) -> None:
        self._close()
        if isinstance(error, GuardError):
            raise error
        if not isinstance(error, ArgumentMissing):
            self._binding.stand_down(error)

    def _close(self) -> None:
        """Leave the hook's `with` and `finally` blocks now, not at garbage collection."""
        try:
            if self._steps is not None:
                self._steps.close()
        except Exception as error:
            self._binding.stand_down(error)


@dataclasses.dataclass
class _LateEvent:
    binding: Binding
    fields: dict[str, Any]
    run: Run | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _LateEvent, (self.binding, self.fields)

    def __deepcopy__(self, memo: object) -> "_LateEvent":
        return self

    def __call__(self) -> None:
        binding = self.binding
        try:
            if binding.unit.is_on():
                (self.run or run.of(None, binding.unit.host.channel)).emit(Dataset(**self.fields), binding.place)
        except GuardError:
            raise
        except Exception as error:
            binding.stand_down(error)
