"""What rules are made of."""

import dataclasses
import enum
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal

from rlguard.events import Event
from rlguard.rules.repairs import Repair, Request

Action = Literal["warn", "fix", "raise"]
EVAL_SET = "eval set"
"""How a fault's `where` begins if its rows are not for training."""
Source = Callable[[int], Mapping[str, Any] | None]
"""For the evidence: from a row's number to its columns there, such as `text`."""
Part = Literal["datasets", "batches", "generation", "rewards", "steps"]


@dataclasses.dataclass(frozen=True)
class Rule:
    name: str
    default: Action
    part: Part
    """The part of a run that it watches."""
    summary: str
    problem: str
    harm: str
    response: str
    advice: str
    reports: tuple[str, ...] = ()
    """Addresses of the upstream reports."""
    lossless: bool = False
    """The repair keeps every value and every row, so strict mode applies it too."""

    @property
    def is_the_users(self) -> bool:
        return "/" in self.name

    def on(
        self, event: type[Event], remembers: Callable[[], Any] | None = None, *, needs: str = "", first: bool = False
    ) -> "Callable[[Find], Check]":
        """Declares a function as this rule's check of every such event, in every framework.

        It gets the event, and with `remembers` also an object made by that function, one for each run. With `needs`,
        it gets only events that have that field. A check that may explain another's fault goes `first`.
        """
        return lambda find: Check(self, event, find, remembers, needs, first)


class Symptom(enum.Enum):
    """What one rule sees, and another may know the cause of."""

    NAN_LOSS = enum.auto()
    NAN_GRADIENT = enum.auto()
    NO_GRADIENT = enum.auto()
    NO_MOVEMENT = enum.auto()
    FLAT_REWARDS = enum.auto()
    NO_STOP = enum.auto()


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
    """Where this case calls for another action than the rule's own."""
    repair: Repair | None = None
    request: Request | None = None
    """How an event's rule asks for a repair."""
    users_code: str = ""
    """The user's own code that comes after what was seen, if any. The default action is then a warning."""
    held_back: str = ""
    """Any other reason why its repair would do harm here. The default action is then a warning."""
    dataset_size: int | None = None
    """Set where the fault is about a whole dataset, which every rank sees alike."""
    on_every_rank: bool = False
    """Any other fault that all ranks find alike, so that one of them prints it."""
    rows_are_gone: bool = False
    """The framework has removed them from the dataset."""
    fate: Literal["", "lost", "cut", "restored"] = ""
    """What becomes of those rows of the dataset. Lost rows are dropped, or teach nothing."""
    source: Source | None = None
    """Where its rows are neither the event's nor those that the hook or the run knows."""
    samples: Sequence[Mapping[str, Any]] = ()
    """Their columns in the evidence, for rollouts that never became rows of a batch."""
    complete: bool = True
    """False if the search for such rows ended early."""
    variant: str = ""
    """Tells apart faults at one place that are no repeats of each other."""
    anywhere: bool = False
    """It is the same finding at whichever place it is seen."""
    routine: bool = False
    """Counted but not printed."""
    times: int = 1
    """How much it adds to the count, where one fault stands for several samples."""
    explains: Sequence[Symptom] = ()
    """What follows from it, unless it is repaired."""
    leaves: Sequence[Symptom] = ()
    """What follows from it even then."""
    symptom: Symptom | None = None
    since: float = 0.0
    """When the symptom was last absent, by time.time(). A fault from before then does not explain it."""

    @property
    def identity(self) -> str:
        if self.dataset_size is None:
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


@dataclasses.dataclass(frozen=True, eq=False)
class Check:
    rule: Rule
    event: type[Event]
    find: Find
    remembers: Callable[[], Any] | None
    needs: str = ""
    first: bool = False


def listing(items: Sequence[object], shown: int = 3) -> str:
    text = ", ".join(map(str, items[:shown]))
    return f"{text} and {len(items) - shown} more" if len(items) > shown else text


def numbered(noun: str, numbers: Sequence[int]) -> str:
    return f"{noun}{'s' * (len(numbers) > 1)} {listing(numbers)}" if numbers else ""


def quoted(names: Iterable[object], shown: int = 8) -> str:
    """Names from the user's data, such as columns and roles, cut short."""
    return listing([repr(str(name)[:40]) for name in names], shown)


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"
