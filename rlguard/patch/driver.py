"""Drives a hook around the original, acts on what it yields, and contains its errors."""

import dataclasses
import functools
import time
from collections.abc import Callable
from contextvars import Token
from types import TracebackType
from typing import Any

from rlguard.core import checks, policy, repairing, runs, signals
from rlguard.core.errors import GuardError
from rlguard.core.host import Peers
from rlguard.output import dashboard, log, record
from rlguard.patch import crash_notes
from rlguard.patch.binding import Binding
from rlguard.patch.call import ArgumentMissing, Call, Site
from rlguard.patch.guard import ATTEMPT, NOT_OURS, RUN, Emit, HookBody, Unwatched
from rlguard.rules.base import Fault
from rlguard.rules.repairs import Repair

_DONE = object()


class Driver(Call):
    _steps: HookBody | None = None
    _proceed: object = _DONE
    _claimed = False
    _token: Token[Call | None] | None = None
    _began = 0.0

    def __init__(self, binding: Binding, site: Site, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.notes = {}
        self._binding = binding
        self._site = site
        self._args = args
        self._kwargs = kwargs

    def memory(self, owner: object) -> dict[str, Any]:
        memory: dict[str, Any] = runs.of(owner).memory(self._binding.unit, dict)
        return memory

    @property
    def peers(self) -> Peers:
        return self._binding.unit.host.peers

    def metrics(self) -> dict[str, int]:
        return dashboard.metrics(self._binding.unit.host)

    def count_for(self, trainer: object) -> None:
        dashboard.follow(runs.of(trainer), self._binding.unit.host)

    def judge_later(self) -> Callable[[Fault], object]:
        return _LaterJudge(self._binding, self._run())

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
                self._steps = hook.body(self)
                step = next(self._steps, _DONE)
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
        if self._steps is not None and self._binding.rules and not stop:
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
        assert self._steps is not None
        while step is not RUN and step is not ATTEMPT and step is not _DONE:
            repaired = step is not None and self._act(step)
            try:
                step = self._steps.send(repaired)
            except StopIteration:
                return _DONE
        return step

    def _act(self, step: Fault | Emit | Unwatched | Repair) -> bool:
        binding = self._binding
        scene = policy.Scene(binding.place, self._run(), binding.unit.host)
        if isinstance(step, Emit):
            scene.event = step.event
            return checks.dispatch(step.event, step.remedies, scene)
        if isinstance(step, Fault):
            if binding.hook.users_code and not step.users_code and self._error is None:
                step.users_code = binding.hook.users_code(self)
            if binding.hook.source:
                scene.source = functools.partial(binding.hook.source, self)
            scene.seconds = time.monotonic() - self._began if self._began else 0.0
            return policy.judge(step, scene)
        if isinstance(step, Unwatched):
            _report_unwatched(step, scene)
            return False
        if binding.unit.rules:
            raise TypeError("a check can change the call only through the repair of a fault")
        repairing.apply(step.plan())
        return True

    def _run(self) -> runs.Run:
        hook = self._binding.hook
        if hook.inner and isinstance(self._outer, Driver):
            return self._outer._run()
        return runs.of(hook.run_of and hook.run_of(self))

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
class _LaterJudge:
    binding: Binding
    run: runs.Run | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _LaterJudge, (self.binding,)

    def __deepcopy__(self, memo: object) -> "_LaterJudge":
        return self

    def __call__(self, fault: Fault) -> None:
        binding = self.binding
        try:
            if binding.unit.is_on():
                policy.judge(fault, policy.Scene(binding.place, self.run or runs.of(None), binding.unit.host))
        except GuardError:
            raise
        except Exception as error:
            binding.stand_down(error)


def _report_unwatched(unwatched: Unwatched, scene: policy.Scene) -> None:
    name = f"{unwatched.trainer.__module__}.{unwatched.trainer.__qualname__}"
    if name not in scene.run.said:
        scene.run.said.add(name)
        record.write("unwatched", trainer=name, reason=unwatched.reason)
        if scene.host.peers.speaks(name):
            log.notice(f"{name} is only partly guarded: {unwatched.reason}")
