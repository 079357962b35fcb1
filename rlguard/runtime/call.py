"""One call of a guarded function. Drives the guard around the original, and contains the guard's errors."""

import inspect
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from types import FrameType, TracebackType
from typing import TYPE_CHECKING, Any

from rlguard.rules.base import Rule
from rlguard.runtime import notes, policy
from rlguard.runtime.errors import GuardError
from rlguard.runtime.guard import ATTEMPT, RUN, Steps

if TYPE_CHECKING:
    from rlguard.runtime.binding import Binding

_KEYWORD_ONLY = sys.maxsize
_REQUIRED = inspect.Parameter.empty
_DONE = object()

_overridden: set[tuple[str, int]] = set()
"""The objects, by guard, whose subclass's override is being guarded right now."""


class _ArgumentMissing(Exception):
    """The caller's mistake, which the original is about to report."""


class Site:
    """What is fixed about one wrapped function."""

    def __init__(self, binding: "Binding", original: Callable[..., Any]) -> None:
        self.binding = binding
        self.original = original
        self.parameters = {
            name: (_KEYWORD_ONLY if parameter.kind is parameter.KEYWORD_ONLY else position, parameter.default)
            for position, (name, parameter) in enumerate(inspect.signature(original).parameters.items())
            if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        }

    def __reduce__(self) -> tuple[Any, ...]:
        return Site, (self.binding, self.original)


class Call:
    """`call["name"]` reads or replaces an argument. After the original, `result` or `error` is its outcome."""

    __slots__ = ("_claim", "_proceed", "_site", "_steps", "args", "error", "kwargs", "result")

    def __init__(self, site: Site, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._site = site
        self.args = args
        self.kwargs = kwargs
        self.result: Any = None
        self.error: Exception | None = None
        self._proceed: object = _DONE
        self._claim: tuple[str, int] | None = None

    def __getitem__(self, name: str) -> Any:
        position, default = self._site.parameters[name]
        if position < len(self.args):
            return self.args[position]
        value = self.kwargs.get(name, default)
        if value is _REQUIRED:
            raise _ArgumentMissing
        return value

    def __setitem__(self, name: str, value: Any) -> None:
        position, _ = self._site.parameters[name]
        if position < len(self.args):
            self.args = (*self.args[:position], value, *self.args[position + 1 :])
        else:
            self.kwargs = {**self.kwargs, name: value}

    @property
    def instance(self) -> Any:
        return self.args[0]

    @property
    def binding(self) -> "Binding":
        return self._site.binding

    @property
    def original(self) -> Callable[..., Any]:
        return self._site.original

    def wants(self, rule: Rule) -> bool:
        """False if the user switched the rule off, so that a costly check can be spared."""
        return policy.is_on(rule)

    def returns(self, result: Any) -> None:
        """Replace the outcome, even if that was an exception."""
        self.result, self.error = result, None

    def callers(self) -> Iterator[FrameType]:
        """The frames above this call, nearest first, without rlguard's own."""
        for frame, _ in traceback.walk_stack(sys._getframe()):
            if not frame.f_globals.get("__name__", "").startswith("rlguard."):
                yield frame

    def crash_locals(self) -> Mapping[str, Any]:
        """The original's local variables as they were when it raised."""
        code = inspect.unwrap(self.original).__code__
        frames = traceback.walk_tb(self.error.__traceback__ if self.error else None)
        return next((frame.f_locals for frame, _ in frames if frame.f_code is code), {})

    def crashed_in(self, package: str) -> bool:
        """Whether the package's own code raised, as opposed to something that it called."""
        frames = [frame for frame, _ in traceback.walk_tb(self.error.__traceback__ if self.error else None)]
        return bool(frames) and frames[-1].f_globals.get("__name__", "").partition(".")[0] == package

    def __enter__(self) -> "Call":
        binding = self._site.binding
        if binding.guard.subclasses:
            claim = (binding.name, id(self.instance))
            if claim in _overridden:
                return self
            self._claim = claim
        args, kwargs = self.args, self.kwargs
        try:
            binding.calls.add()
            self._steps: Steps = binding.check(self)
            step = next(self._steps, _DONE)
            self._proceed = step if step is ATTEMPT else self._advance(step)
        except GuardError:
            self._close()
            raise
        except Exception as error:
            self.args, self.kwargs = args, kwargs
            self._close()
            if not isinstance(error, _ArgumentMissing):
                binding.stand_down(error)
        if self._claim:
            _overridden.add(self._claim)
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> bool:
        if self._claim:
            _overridden.discard(self._claim)
        if error is None:
            if self._proceed is not _DONE:
                self._resume(None)
            return False
        if not isinstance(error, Exception) or isinstance(error, GuardError):
            self._close()
            return False
        if self._proceed is ATTEMPT and self._resume(error) is None:
            return True
        self._close()
        notes.annotate(error, self._site.binding.target.attribute, self._site.parameters, self.args, self.kwargs)
        return False

    def _resume(self, error: Exception | None) -> Exception | None:
        """Run the rest of the guard. Returns the original's exception if it still stands."""
        result, self.error = self.result, error
        try:
            step = next(self._steps, _DONE)
            if step is not _DONE:
                self._advance(step)
            return self.error
        except GuardError:
            self._close()
            raise
        except Exception as bug:
            self.result = result
            self._close()
            if not isinstance(bug, _ArgumentMissing):
                self._site.binding.stand_down(bug)
            return error
        finally:
            self.error = None  # the traceback leads back to this object, and holds the batch

    def _advance(self, step: Any) -> Any:
        """Judge faults from this step on. Returns RUN or ATTEMPT, or _DONE once the guard has ended."""
        while step is not RUN and step is not ATTEMPT and step is not _DONE:
            repaired = step is not None and policy.judge(step, self._site.binding.place)
            try:
                step = self._steps.send(repaired)
            except StopIteration:
                return _DONE
        return step

    def _close(self) -> None:
        """Leave the guard's `with` and `finally` blocks now, not at garbage collection."""
        try:
            if hasattr(self, "_steps"):
                self._steps.close()
        except Exception as error:
            self._site.binding.stand_down(error)
