"""Holds the rules that users declare. Each becomes a Check like rlguard's own, and takes the same path."""

import functools
import inspect
import operator
import re
import sys
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any, Literal, TypeVar

from rlguard.core import settings
from rlguard.events import Event, Part, ReadOnly, Rollouts, Setup, Step, Tokens
from rlguard.output import log, record
from rlguard.rules.base import Action, Check, Fault, Rule

F = TypeVar("F", bound=Callable[..., Any])
_PARTS: dict[type[Event], Part] = {Setup: "datasets", Tokens: "batches", Rollouts: "rewards", Step: "steps"}
_WHOLE_SETUP = frozenset({"rows"})
"""Only the trainer's Setup has this field. Workers give partial ones, which would trip a short rule."""
_NAME = re.compile(r"(?!rlguard)[a-z0-9][a-z0-9_.-]{0,59}/[a-z0-9][a-z0-9_.-]{0,99}")

loading: ContextVar[str | None] = ContextVar("rlguard_plugin", default=None)
"""The plug-in that is being imported."""
_declared: dict[tuple[str, type[Event], str], "OwnRule"] = {}


edition = 0
"""It grows with each declaration."""


class OwnFault:
    """What a rule has found. `rows` are numbers of the event's rows. The texts go into the log and the record."""

    __module__, __qualname__ = "rlguard", "Fault"

    def __init__(self, what: str, cause: str = "", fix: str = "", rows: Iterable[int] | None = None) -> None:
        self.what, self.cause, self.fix = str(what), str(cause or ""), str(fix or "")
        self.rows = () if rows is None else tuple(map(operator.index, rows))
        self._line = sys._getframe(1).f_lineno  # its text may vary, so this tells a repeat from another fault

    def __repr__(self) -> str:
        return f"Fault({self.what!r}, cause={self.cause!r}, fix={self.fix!r}, rows={self.rows!r})"


class Misuse(Exception):
    """A rule has returned something else than faults. The text is rlguard's, so it holds no training data."""


class OwnRule:
    def __init__(self, name: str, event: type[Event], default: Action, function: Callable[..., Any]) -> None:
        self.name, self.event, self.function = name, event, function
        self.module = str(getattr(function, "__module__", ""))
        self.target = f"{self.module}:{_name_of(function)}"
        self.origin = f"{_name_of(function)} in {getattr(sys.modules.get(self.module), '__file__', self.module)}"
        self.plugin = loading.get()
        self.text = inspect.getdoc(function) or ""
        summary = " ".join(self.text.partition("\n\n")[0].split()) or f"A rule of your own, on {event.__name__}"
        self.rule = Rule(name, default, _PARTS[event], summary)
        self.check = Check(self.rule, event, self._find, needs=_WHOLE_SETUP if event is Setup else frozenset())
        self.calls = record.Tally(self._record, growth=2)

    def state(self) -> tuple[Literal["waiting", "active", "skipped", "failed"], str]:
        if settings.active is None:
            return "skipped", "rlguard is off"
        if self.check.failure:
            return "failed", self.check.failure
        if not settings.active.is_on(self.name):
            return "skipped", "it is switched off"
        return ("active", "") if self.calls.count else ("waiting", f"this process has had no {self.event.__name__}")

    def _find(self, original: Event) -> list[Fault]:
        self.calls.add()
        # The rule gets its own copy, so that not even a write to its __dict__ reaches another rule.
        event = type(original)(**{name: functools.partial(getattr, original, name) for name in original._given})
        found = self.function(event)
        if isinstance(found, OwnFault) or not isinstance(found, Iterable) or isinstance(found, str):
            found = [found]
        return [self._completed(each, event) for each in found if each is not None and each is not False]

    def _record(self, calls: int) -> None:
        name = f"{self.name}@{self.target}"
        record.write("guard", id=name, target=self.name, rules=[self.name], state="active", reason="", calls=calls)

    def _completed(self, fault: object, event: Event) -> Fault:
        if not isinstance(fault, OwnFault):
            raise Misuse(f"it returned a {type(fault).__name__}, not an rlguard.Fault or None")
        size = event.size if fault.rows else None
        if size is not None and not all(0 <= row < size for row in fault.rows):
            raise Misuse(f"its fault names a row that is not among the event's {size}")
        return Fault(
            self.rule,
            what=fault.what,
            cause=fault.cause,
            fix=fault.fix,
            rows=list(dict.fromkeys(fault.rows)),
            on_every_rank=_is_the_same_on_every_rank(event),
            variant=f"{_name_of(self.function)} {fault._line}",
        )


def rule(name: str, on: type[Event], default: Literal["warn", "raise"] = "warn") -> Callable[[F], F]:
    """Declares a function as a rule. It gets each event of the kind `on`, and returns a Fault, several, or None.

    `name` has a prefix, as in "acme/short-answers". The function's docstring is what `rlguard explain` prints.
    """
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise ValueError(f"a rule's name is your own prefix, a slash and a name, in lower case, not {name!r}")
    if not any(on is event for event in _PARTS):
        raise ValueError(f"on= takes rlguard.Setup, rlguard.Tokens, rlguard.Rollouts or rlguard.Step, not {on!r}")
    if default not in ("warn", "raise"):
        raise ValueError(f"default= takes 'warn' or 'raise', not {default!r}: a rule of your own makes no repairs")

    def declare(function: F) -> F:
        global edition
        if not callable(function) or inspect.iscoroutinefunction(function):
            raise ValueError(f"the rule {name} must be a plain function, and not async")
        # A notebook's cell may run again, and a file be loaded both by its name and by its path.
        _declared[name, on, _name_of(function)] = OwnRule(name, on, default, function)
        edition += 1
        return function

    return declare


def in_use() -> list[OwnRule]:
    """Return the declared rules, without those of a plug-in that the settings no longer name."""
    named = settings.active.plugins if settings.active else ()
    return [each for each in list(_declared.values()) if not each.plugin or each.plugin in named]


def checks_of(kind: type[Event]) -> list[Check]:
    """Return the checks of the users' rules that are on for this kind of event."""
    active = settings.active
    return [each.check for each in in_use() if each.event is kind and active and active.is_on(each.name)]


def describe_failure(error: BaseException) -> str:
    """Give a rule's error by its type and place only, as its text may quote training data."""
    place = log.users_place(error)
    if isinstance(error, (Misuse, ReadOnly)):
        return f"{error}, at {place}" if place else str(error)
    return f"{type(error).__name__} at {place or 'its call'}, a bug in that rule"


def restart_counts() -> None:
    for each in list(_declared.values()):
        each.calls.restart()


def reset() -> None:
    """The declarations stay, as a module is not imported twice."""
    restart_counts()
    for each in list(_declared.values()):
        each.check.failure = ""


def _name_of(function: object) -> str:
    return str(getattr(function, "__qualname__", type(function).__qualname__))


def _is_the_same_on_every_rank(event: Event) -> bool:
    """Return whether the rule has judged only what all ranks see alike.

    An event keeps each field that has been read.
    """
    if isinstance(event, Step):
        read = vars(event).keys()
        return "loss" not in read and not read.isdisjoint(("gradient_norm", "learning_rate"))
    return isinstance(event, Setup) or bool(event.ranks)
