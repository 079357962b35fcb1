"""Rules are made of these."""

import dataclasses
import enum
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from rlguard.events import Event, Part
from rlguard.rules.repairs import Repair, Request

Action = Literal["warn", "fix", "raise"]


@dataclasses.dataclass(frozen=True)
class Rule:
    name: str
    default: Action
    part: Part
    """The part of a run that it watches."""
    summary: str
    """The page beside the rule's module has the rest: what goes wrong, what rlguard does, and the rule's limits."""
    lossless: bool = False
    """The repair keeps every value and every row, so strict mode applies it too."""
    is_one_finding: bool = False
    """Its fault is the same finding at whichever place it is seen."""

    @property
    def is_the_users(self) -> bool:
        return "/" in self.name

    def on(
        self,
        event: type[Event],
        remembers: Callable[[], Any] | None = None,
        *,
        needs: Iterable[str] = (),
        first: bool = False,
        only_faults: bool = False,
    ) -> "Callable[[Find], Check]":
        """Declares a function as this rule's check of every such event, in every framework.

        It gets the event, and with `remembers` also an object made by that function, one for each run. With `needs`,
        it gets only events that have those fields. A check that may explain another's fault goes `first`.
        One that is after `only_faults` can do without a sound Step that follows another.
        """
        return lambda find: Check(self, event, find, remembers, frozenset(needs), first, only_faults)


class Symptom(enum.Enum):
    """What one rule sees, and another may know the cause of."""

    NAN_LOSS = enum.auto()
    NAN_GRADIENT = enum.auto()
    NO_GRADIENT = enum.auto()
    NO_MOVEMENT = enum.auto()
    FLAT_REWARDS = enum.auto()
    NO_STOP = enum.auto()
    ENGINE_GAP = enum.auto()


class Chain(NamedTuple):
    """Links a fault to those of other rules, so that the user is told of the deepest cause."""

    explains: Sequence[Symptom] = ()
    """These follow from the fault, unless it is repaired."""
    leaves: Sequence[Symptom] = ()
    """These follow from it even then."""
    symptom: Symptom | None = None
    """The fault is itself this symptom."""
    since: float = 0.0
    """When the symptom was last absent, by time.time(). A fault from before then does not explain it."""


Fate = Literal["", "dropped", "useless", "cut", "restored"]
"""Useless rows teach nothing, and the framework keeps them. Restored ones were taken for useless, and are not."""


class Share(NamedTuple):
    """Marks a fault that is about a whole dataset, which every rank sees alike."""

    size: int
    complete: bool = True
    """False if the search for such rows ended early."""


@dataclasses.dataclass(slots=True)
class Fault:
    """One thing that is wrong. Its text holds numbers, shapes and names of settings, never training data."""

    rule: Rule
    what: str
    cause: str
    fix: str
    where: str = ""
    rows: Sequence[int] = ()
    details: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    default: Action | None = None
    """This case calls for another action than the rule's own."""
    repair: Repair | Request | None = None
    """A rule that judges an event can only request a repair, which the adapter may be able to make."""
    users_code: str = ""
    """The user's own code that comes after what was seen, if any. The default action is then a warning."""
    held_back: str = ""
    """Any other reason why its repair would do harm here. The default action is then a warning."""

    variant: str = ""
    """It tells apart faults at one place that are no repeats of each other."""
    routine: bool = False
    """It is counted but not printed."""
    on_every_rank: bool = False
    """All ranks find it alike, so one of them prints it."""
    samples: Sequence[Mapping[str, Any]] = ()
    """It stands for these rollouts, which never became rows. Each counts once, and has its columns in the evidence."""
    examples: Sequence[Mapping[str, Any]] = ()
    """These rollouts, from any steps, are its evidence."""
    of_dataset: Share | None = None
    fate: Fate = ""
    chain: Chain = Chain()  # noqa: RUF009 (it is immutable)

    @property
    def identity(self) -> str:
        if self.of_dataset is None:
            return self.variant
        return f"{self.what} {self.where} {self.cause} {numbered('row', self.rows)} {sum(self.rows)}"


@dataclasses.dataclass(frozen=True)
class Verified:
    """What a check has found to be sound, for the summary. It replaces that rule's earlier one for the run."""

    text: str
    """Empty if the earlier one no longer holds."""
    scope: str = ""


@dataclasses.dataclass(frozen=True)
class Withdrawn:
    """The rule's earlier faults no longer explain this symptom."""

    symptom: Symptom


Find = Callable[..., Iterable[Fault | Verified | Withdrawn]]


@dataclasses.dataclass(eq=False)
class Check:
    """One rule's function for one kind of event. See `Rule.on`."""

    rule: Rule
    event: type[Event]
    find: Find
    remembers: Callable[[], Any] | None = None
    needs: frozenset[str] = frozenset()
    first: bool = False
    only_faults: bool = False
    failure: str = ""
    """Why it has stood down in this process."""


def listing(items: Sequence[object], shown: int = 3) -> str:
    text = ", ".join(map(str, items[:shown]))
    return f"{text} and {len(items) - shown} more" if len(items) > shown else text


def numbered(noun: str, numbers: Sequence[int]) -> str:
    return f"{noun}{'s' if len(numbers) > 1 else ''} {listing(numbers)}" if numbers else ""


def quoted(names: Iterable[object], shown: int = 8) -> str:
    """Names from the user's data, such as columns and roles, cut short."""
    return listing([repr(str(name)[:40]) for name in names], shown)


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"
