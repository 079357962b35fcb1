"""A repair is data. Rules and guards describe it, and only the core applies it."""

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

ABSENT = object()


@dataclass(slots=True)
class Edit:
    owner: Any
    key: Any
    value: Any
    is_item: bool


def set_attribute(owner: object, name: str, value: object) -> Edit:
    return Edit(owner, name, value, is_item=False)


def set_item(mapping: object, key: object, value: object) -> Edit:
    return Edit(mapping, key, value, is_item=True)


def remove_item(mapping: object, key: object) -> Edit:
    return Edit(mapping, key, ABSENT, is_item=True)


Edits = Sequence[Edit]
Plan = Callable[[], Edits]
"""Works out the new values, and changes nothing itself."""


@dataclass(slots=True)
class Repair:
    plan: Plan
    done: str
    drops_rows: bool = False
    """It removes the fault's rows from a dataset, which all ranks must do or none."""


class Remedy(enum.Enum):
    """What an event's rule may ask for. An adapter offers those that it can carry out."""

    LEAVE_OUT = "these rows get no advantage, and the others what they would get without them"
    ZERO = "these rows' advantages become 0"
    DROP = "these rows are taken out of the dataset"
    BUILD_EMPTY = "a dataset of no rows is made, where the framework has crashed on it"
    SPARE = "rotation leaves the last sound checkpoint alone, or that of this step"
    SKIP = "the optimizer leaves this step's update out"


@dataclass(slots=True)
class Request:
    remedy: Remedy
    rows: Sequence[int]
    done: str
