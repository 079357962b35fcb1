"""`rlguard.Run` is the adapter that users feed themselves, from a hand-written training loop."""

import contextlib
import os
import sys
from collections.abc import Iterator
from types import TracebackType
from typing import Any

from rlguard.adapters import _own_events
from rlguard.adapters._own_course import OwnCourse
from rlguard.adapters.torch import _models
from rlguard.adapters.torch._channel import CHANNEL
from rlguard.adapters.torch._own_optimizer import OptimizerWatch
from rlguard.core import settings, signals
from rlguard.core.errors import GuardError
from rlguard.core.run import Run
from rlguard.events import Event, Part, Rollouts, RowCount, Setup, Step, Tokens
from rlguard.output import log, record

_NAME = "rlguard.Run"


class OwnRun:
    """Guards a hand-written loop. Inside the `with` block, each step of the optimizer is checked.

    A step whose gradient is not finite is skipped. Give `emit` your rollouts or tokens to have those checked too.
    With rlguard off, it does nothing.
    """

    __module__, __qualname__ = "rlguard", "Run"

    def __init__(self, model: Any = None, optimizer: Any = None, tokenizer: Any = None) -> None:
        self._model, self._optimizer, self._tokenizer = model, optimizer, tokenizer
        caller = sys._getframe(1)
        self._place = f"{_NAME} at {os.path.basename(caller.f_code.co_filename)}:{caller.f_lineno}"
        self._run = Run(CHANNEL)
        self._watch: OptimizerWatch | None = None
        self._has_failed = False
        self._course: OwnCourse | None = None

    def __enter__(self) -> "OwnRun":
        if self._is_on():
            try:
                with self._contained():
                    self._begin()
            except BaseException as error:  # Python does not call __exit__ then
                self.__exit__(type(error), error, None)
                raise
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        watch, self._watch = self._watch, None
        course, self._course = self._course, None
        try:
            if watch is not None:
                with self._contained():
                    watch.close()
                    if error is None and self._is_on():
                        watch.progress.look("end")
        except GuardError as stop:
            error = stop
            raise
        finally:
            if course is not None:
                with self._contained():
                    course.end(error)

    def emit(self, event: Rollouts | Tokens | Step | Setup) -> None:
        """Have the rules judge this event. A rule that lacks one of its fields stands aside."""
        if not isinstance(event, (Rollouts, Tokens, Step, Setup)):
            raise TypeError(f"emit takes an rlguard.Rollouts, Tokens, Step or Setup, not a {type(event).__name__}")
        if self._is_on():
            with self._contained():
                self._judge(event)

    @contextlib.contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Name what the loop does in this block, such as "generation". A finding from there gives that name."""
        before, self._run.phase = self._run.phase, str(name)
        course, failure = self._course if self._is_on() else None, None
        if course:
            with self._contained():
                course.enter(self._run.phase)
        try:
            yield
        except BaseException as error:
            failure = error
            raise
        finally:
            self._run.phase = before
            if course:
                with self._contained():
                    course.go_back(before, failure)
            del failure  # it leads back to this frame

    def _is_on(self) -> bool:
        return settings.active is not None and not self._has_failed

    def _begin(self) -> None:
        model, optimizer = self._model, self._optimizer
        self._course = OwnCourse(self._run, self._place, self._is_on, counts_steps=optimizer is not None)
        unseen = "it was given no optimizer" if optimizer is None else "no rule has seen an optimizer step"
        self._expect(unseen, "steps")
        fields: dict[str, Any] = {"model": model, "tokenizer": self._tokenizer}
        if optimizer is not None:
            fields["optimizer"] = lambda: _models.settings_of(optimizer)
            if hasattr(model, "named_parameters"):
                fields |= _models.fields(model, optimizer)
        self._run.emit(Setup(**fields, rows=RowCount(None, {}, 0, complete=True, counted=False)), self._place)
        if optimizer is not None:
            self._watch = OptimizerWatch(self._run, self._place, optimizer, model, self._is_on, self._contained)
            self._watch.progress.on_step = self._course.optimizer_has_stepped

    def _judge(self, given: Event) -> None:
        try:
            events = _own_events.completed(given, self._model, self._tokenizer)
        except _own_events.Unusable as error:
            reason = f"a {type(given).__name__} was not checked, as {error}"
            self._run.coverage.cannot_watch(OwnRun, reason, *type(given)().parts)
            return
        self._expect("no rule had the fields that it needs", *events[-1].parts)
        self._run.step = events[-1].step if events[-1].step is not None else self._run.step
        if self._watch and isinstance(given, Rollouts):
            self._watch.progress.from_rewards = True
        if self._course:
            self._course.see(events[-1])
        if isinstance(events[-1], Rollouts):
            self._run.past.see_responses(events[-1])
        for event in events:
            self._run.emit(event, self._place)

    def _expect(self, reason: str, *parts: Part) -> None:
        self._run.coverage.expect(_NAME, dict.fromkeys(parts, reason), in_this_process=True)

    @contextlib.contextmanager
    def _contained(self) -> Iterator[None]:
        try:
            yield
        except GuardError:
            raise
        except Exception as error:
            signals.pass_on(error)
            reason = log.describe_bug(error)
            self._has_failed = True
            record.failure(_NAME, reason)
            log.notice(f"{self._place} stands down and the run goes on without it: {reason}")
