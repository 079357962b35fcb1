"""What rules are made of."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal

Action = Literal["warn", "fix", "raise"]


@dataclasses.dataclass(frozen=True)
class Rule:
    name: str
    default: Action
    summary: str
    problem: str
    harm: str
    response: str
    advice: str
    reports: tuple[str, ...] = ()
    """Addresses of the upstream reports."""
    lossless: bool = False
    """The repair keeps every value and every row, so strict mode applies it too."""


@dataclasses.dataclass(slots=True)
class Repair:
    apply: Callable[[], None]
    done: str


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
    dataset_size: int | None = None
    """Set where the fault is about a whole dataset, which every rank sees alike."""
    variant: str = ""
    """Tells apart faults at one place that are no repeats of each other."""
    routine: bool = False
    """Counted but not printed."""

    @property
    def identity(self) -> str:
        if self.dataset_size is None:
            return self.variant
        return f"{self.what} {self.where} {self.cause} {self.rows_text} {sum(self.rows)}"

    @property
    def rows_text(self) -> str:
        return f"{'row' if len(self.rows) == 1 else 'rows'} {listing(self.rows)}" if self.rows else ""


def listing(items: Sequence[object], shown: int = 3) -> str:
    text = ", ".join(map(str, items[:shown]))
    return f"{text} and {len(items) - shown} more" if len(items) > shown else text


def quoted(names: Iterable[object], shown: int = 8) -> str:
    """Names from the user's data, such as columns and roles, cut short."""
    return listing([repr(str(name)[:40]) for name in names], shown)


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"
