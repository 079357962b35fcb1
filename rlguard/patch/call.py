"""A Call is one call of a guarded function, as its guard sees it.

Nothing here changes the call. The `with_` methods describe a change, and the runtime makes it only as part of a repair.
"""

import abc
import inspect
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from types import FrameType
from typing import Any

from rlguard.core import settings
from rlguard.core.repairing import OriginalFailed
from rlguard.core.run import NO_REMEDIES, Remedies, Run
from rlguard.events import Event, Part
from rlguard.patch import wrappers
from rlguard.patch.targets import Target
from rlguard.rules.base import Rule
from rlguard.rules.repairs import Edits, set_attribute

_KEYWORD_ONLY = sys.maxsize
_REQUIRED = inspect.Parameter.empty


class ArgumentMissing(Exception):
    """The caller's mistake, which the original is about to report."""


class Site:
    """What is fixed about one wrapped function."""

    def __init__(self, target: Target, original: Callable[..., Any]) -> None:
        self.target = target
        self.original = original
        self.parameters = {
            name: (_KEYWORD_ONLY if parameter.kind is parameter.KEYWORD_ONLY else position, parameter.default)
            for position, (name, parameter) in enumerate(inspect.signature(original).parameters.items())
            if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        }

    def __reduce__(self) -> tuple[Any, ...]:
        return Site, (self.target, self.original)


class Call(abc.ABC):
    """`call["name"]` reads an argument. After the original, `result` or `error` is its outcome."""

    __slots__ = ("__dict__", "notes")  # every quick path reads them

    notes: dict[str, Any]
    """Where the guard's inner hooks leave what they saw, for the length of this call."""
    _site: Site
    _args: tuple[Any, ...]
    _kwargs: dict[str, Any]
    _result: Any = None
    _error: Exception | None = None
    _settled = False
    _outer: "Call | None" = None
    _follow_ups: "tuple[Callable[[Call], Edits], ...]" = ()
    _afterwards: Callable[[BaseException | None], object] | None = None

    def __getitem__(self, name: str) -> Any:
        position, default = self._site.parameters[name]
        if position < len(self._args):
            return self._args[position]
        value = self._kwargs.get(name, default)
        if value is _REQUIRED:
            raise ArgumentMissing
        return value

    def keyword(self, name: str) -> Any:
        """Return an argument that the function takes as part of its **kwargs, or None."""
        return self._kwargs.get(name)

    @property
    def arguments(self) -> list[Any]:
        """The values of all of them, for a subclass's method that may have other names."""
        return [*self._args, *self._kwargs.values()]

    @property
    def instance(self) -> Any:
        return self._args[0]

    @property
    def result(self) -> Any:
        return self._result

    @property
    def error(self) -> Exception | None:
        return self._error

    @property
    def target(self) -> Target:
        return self._site.target

    @property
    def wrapped(self) -> Any:
        """What this hook's wrapper is around."""
        return self._site.original

    @property
    def function(self) -> Any:
        """The guarded function without any wrapper."""
        return wrappers.of(self._site.original)[-1]

    @property
    def outer(self) -> "Call | None":
        """The call under way, at another of this guard's hooks, from which this one came."""
        return self._outer

    @abc.abstractmethod
    def memory(self, owner: object) -> dict[str, Any]:
        """Return what this guard, and no other, remembers for as long as that trainer or dataset lives."""

    @property
    @abc.abstractmethod
    def run(self) -> Run:
        """The run to which this call belongs."""

    @abc.abstractmethod
    def run_of(self, owner: object) -> Run:
        """Return the run of another trainer or dataset."""

    @property
    @abc.abstractmethod
    def place(self) -> str:
        """Where a message says that this call was."""

    @abc.abstractmethod
    def emit(self, event: Event, remedies: Remedies = NO_REMEDIES) -> bool:
        """Feed the event to the run. Return True if a rule has had one of the remedies applied."""

    @abc.abstractmethod
    def begins(self, trainer: object, *parts: Part, in_this_process: bool = False) -> None:
        """Note that the trainer starts a run with these parts. The job is not clean unless each gets checked."""

    @abc.abstractmethod
    def has_seen_enough(self) -> None:
        """Let none of the guard's inner hooks run for the rest of the outer call. They then cost next to nothing."""

    @property
    @abc.abstractmethod
    def is_guarding(self) -> Callable[[], bool]:
        """It tells, from any thread and at any later time, whether this guard is still at work."""

    def afterwards(self, action: Callable[[BaseException | None], object]) -> None:
        """Have this done when the original has ended, in whatever way. It gets the exception, and cannot change it."""
        self._afterwards = action

    @abc.abstractmethod
    def emit_later(self, **fields: Any) -> Callable[[], object]:
        """Return a way to emit such a Dataset after this call has returned, as from a stream. It can be pickled."""

    @property
    def wants_evidence(self) -> bool:
        return settings.active is not None and settings.active.evidence

    def wants(self, rule: Rule) -> bool:
        """Return False if the user switched the rule off, so that a costly check can be spared."""
        return settings.active is not None and settings.active.is_on(rule.name)

    def must_repair(self, rule: Rule) -> bool:
        """Return whether the user has asked for this rule's repair by name, whatever code of theirs comes later."""
        return settings.active is not None and settings.active.rules.get(rule.name) == "fix"

    def callers(self) -> Iterator[FrameType]:
        """Return the frames above this call, nearest first, without rlguard's own."""
        frame: FrameType | None = sys._getframe()
        while frame is not None:  # traceback.walk_stack works out each line number, which is slow in a long function
            if not frame.f_globals.get("__name__", "").startswith("rlguard."):
                yield frame
            frame = frame.f_back

    def crashed_frames(self) -> list[FrameType]:
        """Return the frames that the exception has come through, outermost first."""
        return [frame for frame, _ in traceback.walk_tb(self._error.__traceback__ if self._error else None)]

    def crash_locals(self) -> Mapping[str, Any]:
        """Return the variables of the original and of its inner functions, as they were when it raised."""
        own = wrappers.code_in(self.function.__code__)
        frames = [frame for frame in self.crashed_frames() if frame.f_code in own]
        return {name: value for frame in frames for name, value in frame.f_locals.items()}

    def crashed_in_own_code(self) -> bool:
        """Return whether the framework's own code raised, as opposed to something that it called."""
        return any(
            frame.f_globals is self.function.__globals__
            or frame.f_globals.get("__name__", "").partition(".")[0] == self.target.package
            for frame in self.crashed_frames()[-1:]
        )

    def with_arguments(self, **changes: Any) -> Edits:
        args, kwargs = self._changed(changes)
        return [set_attribute(self, "_args", args), set_attribute(self, "_kwargs", kwargs)]

    def with_result(self, result: Any) -> Edits:
        """Replaces the outcome, even an exception. Before the original has run, this stands in for it."""
        values = {"_result": result, "_error": None, "_settled": True}
        return [set_attribute(self, name, value) for name, value in values.items()]

    def with_follow_up(self, plan: "Callable[[Call], Edits]") -> Edits:
        """Describe the rest of a repair that an inner hook begins. It is applied when this call's original returns."""
        return [set_attribute(self, "_follow_ups", (*self._follow_ups, plan))]

    def rerun(self, **changes: Any) -> Any:
        """Return what the original gives for other arguments. A repair's plan may need that."""
        args, kwargs = self._changed(changes)
        try:
            return self._site.original(*args, **kwargs)
        except Exception as error:
            raise OriginalFailed from error

    def _changed(self, changes: Mapping[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        args, kwargs = list(self._args), dict(self._kwargs)
        for name, value in changes.items():
            position, _ = self._site.parameters[name]
            if position < len(args):
                args[position] = value
            else:
                kwargs[name] = value
        return tuple(args), kwargs
