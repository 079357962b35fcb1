"""Holds what a run remembers. The policy and the outputs read this, and `Run` adds the way to feed it."""

import dataclasses
import itertools
from collections import Counter
from typing import Any

from rlguard.core.census import Census
from rlguard.core.channel import Channel
from rlguard.core.coverage import Coverage
from rlguard.core.lifecycle.position import Position
from rlguard.core.once import Once
from rlguard.core.past import Past, trainings
from rlguard.events import Source
from rlguard.rules.base import Check

_numbers = itertools.count()


@dataclasses.dataclass
class Counts:
    """The findings that are not routine, by rule."""

    alike: Counter[str] = dataclasses.field(default_factory=Counter)
    """Those that every rank has."""
    apart: Counter[str] = dataclasses.field(default_factory=Counter)


class RunState:
    def __init__(self, channel: Channel) -> None:
        self.number = next(_numbers)
        self.channel = channel
        self.notes = channel if channel.spans_roles else Channel()
        """What its rules leave for each other. Where the job has several roles, all its processes share them."""
        self.name = ""
        """What the summary calls its trainer, where a process may have several."""
        self.step: int | None = None
        """The number under which the trainer logs the step that is under way, if that is known."""
        self.phase = ""
        """The name that the user's own loop has given to what it does."""
        self.position = Position()
        self.own_past = Past()
        self.once = Once()
        self.coverage = Coverage(self.number, channel)
        self.census = Census()
        self.counts = Counts()
        self.sources: dict[str, Source] = {}
        """The datasets as the user gave them, by their labels. Only kept for the evidence."""
        self.memories: dict[Check, Any] = {}
        """What each check remembers from one event to the next."""

    @property
    def past(self) -> Past:
        """An experience maker or an optimizer has a run of its own, and serves the training that is under way."""
        return self.own_past if self.own_past.position or not trainings else trainings[-1]
