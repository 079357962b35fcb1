"""Knows a run's step and phase, and how long each phase has taken before. Every step passes here, so it is cheap."""

import statistics
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from rlguard.core import failures, settings
from rlguard.core.lifecycle.memory import MemoryTrail
from rlguard.rules.phases import EVALUATING, SAVING, STARTING

SHORTEST_LIMIT = 180.0
"""Seconds. A stream or a judge that retries its request is back within that time."""
FIRST_TIME_LIMIT = 3600.0
"""Seconds. The first time may load, compile or warm up, and nothing shows how long that takes."""
_TIMES_THE_USUAL, _TIMES_THE_LONGEST = 5, 2
_WHOLE = (EVALUATING, SAVING)
"""What is loaded, generated or scored within one of these belongs to it."""
_KEPT = 32
_MOST_ENDED = 500
_PHASES_SHOWN = 12
_MOST_PHASES = 100
"""A loop of the user's might put its step into each name."""

clock: Callable[[], float] = time.monotonic


class _Durations:
    """The seconds that one phase has taken in each step. The first time counts only until there is a second."""

    def __init__(self, first: float) -> None:
        self.recent = deque([first], maxlen=_KEPT)
        self.longest, self.is_first = first, True

    def add(self, seconds: float) -> None:
        if self.is_first:
            self.recent.clear()
            self.longest, self.is_first = seconds, False
        elif seconds > self.longest:
            self.longest = seconds
        self.recent.append(seconds)


class Outstanding(NamedTuple):
    """These rollouts are under way."""

    number: int
    rows: Callable[[], Iterable[int | None] | None] = tuple
    """It gives their rows in the dataset. Only a stall calls it, from another thread."""
    task: object = None
    """The asyncio task that works on them."""


class Position:
    def __init__(self) -> None:
        self.step: int | None = None
        """The one that is under way. None before the first, or if the loop does not count them."""
        self.steps: int | None = None
        self.phase = STARTING
        self.has_started = False
        self.moved_at = self.step_began_at = self._entered_at = clock()
        self.memory = MemoryTrail()
        self.had_a_new_phase = False
        """Some phase came for the first time in the step before, so another rank may still be in it."""
        self.outstanding: dict[object, Outstanding] = {}
        self.checkpoint: tuple[int, str] | None = None
        """The step and the path of the last one that is complete. The path is empty while none has been saved."""
        self.names: Mapping[str, str] = {}
        """For each phase, the framework's settings that bound its memory."""
        self.failed_in: tuple[int, int | None, str] | None = None
        """The id of an exception of this step, with the step and the innermost phase that it has left."""
        self.on_change: Callable[[], None] | None = None
        self.on_ended_steps: Callable[[list[tuple[int | None, dict[str, float]]]], None] | None = None
        self._totals: dict[str, float] = {}
        self._spent: dict[str, float] = {}
        self._ended: list[tuple[int | None, dict[str, float]]] = []
        self._history: dict[str, _Durations] = {}

    def enter(self, phase: str, step: int | None = None) -> None:
        """Go on to this phase. A `step` that is not the current one begins here."""
        now, spent = clock(), self._spent
        spent[self.phase] = spent.get(self.phase, 0.0) + now - self._entered_at
        self.phase = phase
        self.moved_at = self._entered_at = now
        if step is not None and step != self.step:
            self.begin_step(step)
        elif self.on_change:
            self.on_change()

    def visit(self, phase: str) -> str:
        """Enter a phase for a while, and return the one to go back to."""
        before = self.phase
        self.enter(before if before in _WHOLE and phase not in _WHOLE else phase)
        return before

    def go_back(self, phase: str, error: BaseException | None = None) -> None:
        """End a visit, which may have failed."""
        if error is not None:
            self.failed_in = id(error), *self.moment_of(error)
        self.enter(phase)

    def moment_of(self, error: BaseException) -> tuple[int | None, str]:
        """Return the step and the phase in which this exception arose."""
        if self.failed_in and self.failed_in[0] in map(id, failures.causes(error)):
            return self.failed_in[1:]
        return self.step, self.phase

    def begin_step(self, step: int | None) -> None:
        spent, self._spent, self.had_a_new_phase, self.failed_in = self._spent, {}, False, None
        if self.has_started:
            self._ended.append((self.step, spent))
            is_due = self.memory.step_has_ended(self.moved_at) or len(self._ended) >= _MOST_ENDED
            if is_due or not self._history.keys() >= spent.keys():
                self._take_stock()
        self.step, self.step_began_at, self.has_started = step, self.moved_at, True
        if self.on_change:
            self.on_change()

    def _take_stock(self) -> None:
        """Quick steps are added up together, once a second."""
        history, ended, self._ended = self._history, self._ended, []
        for _, spent in ended:
            for phase, seconds in spent.items():
                if phase in history:
                    history[phase].add(seconds)
                elif len(history) < _MOST_PHASES:
                    history[phase], self.had_a_new_phase = _Durations(seconds), True
                if phase in history:
                    self._totals[phase] = self._totals.get(phase, 0.0) + seconds
        if self.on_ended_steps and ended:
            self.on_ended_steps(ended)

    def finish(self) -> None:
        """Count the last step too."""
        if self.has_started and self.on_ended_steps:
            self._spent[self.phase] = self._spent.get(self.phase, 0.0) + clock() - self._entered_at
            self._ended.append((self.step, self._spent))
            self._spent, self._entered_at = {}, clock()
            self._take_stock()

    def time_by_phase(self) -> dict[str, float]:
        """Return the seconds of the steps that have ended, for the phases that took longest."""
        longest = sorted(self._totals.copy().items(), key=lambda each: -each[1])[:_PHASES_SHOWN]
        return {phase[:60]: round(seconds, 3) for phase, seconds in longest}

    def move(self) -> None:
        """Note progress within the phase, such as a rollout that has come back."""
        self.moved_at = clock()
        if self.on_change:
            self.on_change()

    def has_been_in(self, *phases: str) -> bool:
        """Return whether this step has come to any of these phases."""
        return self.phase in phases or not self._spent.keys().isdisjoint(phases)

    def leave_out(self, seconds: float) -> None:
        """Count this time for nothing, because the process was suspended."""
        now = clock()
        self.moved_at = min(self.moved_at + seconds, now)
        self._entered_at = min(self._entered_at + seconds, now)

    def usual(self) -> float | None:
        durations = self._history.get(self.phase)
        return statistics.median(durations.recent.copy()) if durations else None

    def chosen_limit(self) -> float | None:
        """Return the user's own limit, once it applies."""
        return settings.active.stall_seconds if settings.active and self.has_started else None

    def limit(self) -> float:
        """Return the seconds for which nothing may move in this phase."""
        if chosen := self.chosen_limit():
            return chosen
        if (durations := self._history.get(self.phase)) is None:
            return FIRST_TIME_LIMIT
        if durations.longest * _TIMES_THE_USUAL <= SHORTEST_LIMIT:  # this spares a quick step the median
            return SHORTEST_LIMIT
        usual = statistics.median(durations.recent.copy())
        return max(SHORTEST_LIMIT, _TIMES_THE_USUAL * usual, _TIMES_THE_LONGEST * durations.longest)
