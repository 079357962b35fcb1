"""Finds a fall in a run's mean rewards, from those alone. docs/learning.md gives the reason for each number."""

import itertools
import math
import statistics
from collections import deque
from typing import NamedTuple

WINDOW = 20
"""The level of the reward is the median of so many batches, so that no single batch moves it."""
PATIENCE = 10
_FIRST = 5
"""From so many batches on there is a level, as a run may fall at once."""
_NOISES = 2
_OF_ITS_SIZE = 0.1
"""A run that has resumed on a plateau has gained nothing, and must not be reported for a drift."""
_KEPT = 2000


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
        """So many in a row have had a level that counts as fallen."""
        self.step = 0
        self.has_a_new_peak = False
        self._window: deque[float] = deque(maxlen=WINDOW)
        self._history: deque[tuple[int, float]] = deque(maxlen=_KEPT)
        self._start = self._peak = 0.0
        self.limit = -math.inf
        """A reward above this is not low."""
        self._peak_step: int | None = None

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
        if self.has_a_new_peak:
            self._peak, self._peak_step = level, self._history[-(size + 1) // 2][0]
            self.limit = level - max((level - self._start) / 2, _OF_ITS_SIZE * abs(level))
        self.low_batches = self.low_batches + 1 if level < self.limit and self.is_low(level) else 0

    def is_low(self, reward: float) -> bool:
        """Return whether it lies below the peak by half of what the run had gained, and by more than noise."""
        if self._peak_step is None or reward >= self.limit:
            return False
        means = [mean for step, mean in self._history if step <= self._peak_step + WINDOW // 2][-5 * WINDOW :]
        noise = statistics.median([abs(after - before) for before, after in itertools.pairwise(means)] or [0.0])
        return self._peak - reward > _NOISES * noise

    def fall(self) -> Fall:
        assert self._peak_step is not None
        since = [each for each in self._history if each[0] >= self._peak_step]
        now = statistics.median(mean for _, mean in since[-PATIENCE:])
        # The fall begins where the batches stop adding up to more than three quarters of the way up.
        surpluses = itertools.accumulate((mean - self._peak + (self._peak - now) / 4 for _, mean in since), initial=0.0)
        good = max(enumerate(surpluses), key=lambda each: each[1])[0]
        return Fall(self._start, self._peak, self._peak_step, since[min(good, len(since) - 1)][0], now)
