"""Finds a fall in a run's mean rewards, from those alone. docs/learning.md gives the reason for each number."""

import itertools
import math
import statistics
from collections import deque
from typing import NamedTuple

from rlguard.rules.rewards import chance

WINDOW = 20
"""The level of the reward is the median of so many batches, so that no single batch moves it."""
PATIENCE = 10
_FIRST = 5
"""From so many batches on there is a level, as a run may fall at once."""
_OF_ITS_SIZE = 0.1
"""A run that has resumed on a plateau has gained nothing, and must not be reported for a drift."""


class Fall(NamedTuple):
    start: float
    peak: float
    peak_step: int
    began: int
    """The step of the first batch that was worse."""
    now: float


class Level:
    def __init__(self) -> None:
        self.low_batches = 0
        """So many in a row have had a level below the limit."""
        self.step = 0
        self.has_a_new_peak = False
        self._window: deque[float] = deque(maxlen=WINDOW)
        self._history: deque[tuple[int, float]] = deque(maxlen=chance.KEPT)
        self._start = self._peak = 0.0
        self.limit = -math.inf
        """A reward above this is not low."""
        self._peak_step: int | None = None
        self._since_peak = 0
        """So many batches have come, from the first of those that made the peak."""

    def add(self, step: int, mean: float) -> None:
        window = self._window
        window.append(mean)
        self._history.append((step, mean))
        self.step, size = step, len(window)
        if size < _FIRST:
            return
        ordered = sorted(window)
        level = (ordered[size // 2] + ordered[(size - 1) // 2]) / 2
        if self._peak_step is None:
            self._start = level
        self.has_a_new_peak = self._peak_step is None or level > self._peak
        self._since_peak = size if self.has_a_new_peak else self._since_peak + 1
        if self.has_a_new_peak:
            self._peak, self._peak_step = level, self._history[-(size + 1) // 2][0]
            self.limit = level - max((level - self._start) / 2, _OF_ITS_SIZE * abs(level))
        self.low_batches = self.low_batches + 1 if level < self.limit else 0

    def has_dropped(self) -> bool:
        """Return whether the reward has dropped since its peak by more than chance, as a peak is partly luck."""
        means = [mean for _, mean in self._history]
        if not chance.has_dropped(means[-self._since_peak :]):
            return False
        # A run that has only wandered has neither risen to its peak nor ended below all that came before.
        return chance.has_dropped(means) or chance.has_risen(means[: len(means) - self._since_peak + WINDOW])

    def fall(self) -> Fall:
        assert self._peak_step is not None
        since = [each for each in self._history if each[0] >= self._peak_step]
        now = statistics.median(mean for _, mean in since[-PATIENCE:])
        # The fall begins where the batches stop adding up to more than three quarters of the way up.
        surpluses = itertools.accumulate((mean - self._peak + (self._peak - now) / 4 for _, mean in since), initial=0.0)
        good = max(enumerate(surpluses), key=lambda each: each[1])[0]
        return Fall(self._start, self._peak, self._peak_step, since[min(good, len(since) - 1)][0], now)
