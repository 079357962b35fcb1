"""Remembers how much memory a run has used, and how large its batches were."""

import sys
from collections.abc import Callable
from typing import NamedTuple

from rlguard.core.lifecycle import processes

_EVERY_STEP_UNTIL = 32
"""Later steps are measured at most once a second."""
_KEPT = 64
ANY_PHASE = ""
"""A hand-written loop does not say which phase its batch is for."""


class Reading(NamedTuple):
    """The bytes in use between two steps."""

    steps: int
    host: int | None
    gpu: int | None


class GpuGauge:
    """This gauge finds no GPU. A layer extends it."""

    def in_use(self) -> int | None:
        """The thread that trains calls this, as only it knows its device."""
        return None

    def peak(self) -> int | None:
        return None


class MemoryTrail:
    def __init__(self) -> None:
        self.gpu = GpuGauge()
        self.readings: list[Reading] = []
        self.tokens: dict[str, int] = {}
        """For each phase, those of the batch that is under way."""
        self.fitted: dict[str, int] = {}
        """For each phase, those of the largest batch that has come through."""
        self.on_reading: Callable[[], None] | None = None
        self._steps, self._read_at, self._gpu_peak = 0, 0.0, 0

    def batch_has_fitted(self) -> None:
        for phase, tokens in self.tokens.items():
            if tokens > self.fitted.get(phase, 0):
                self.fitted[phase] = tokens

    def step_has_ended(self, now: float) -> bool:
        """Return whether the memory was read."""
        if self.tokens != self.fitted:
            self.batch_has_fitted()
        self._steps += 1
        if self._steps > _EVERY_STEP_UNTIL and now - self._read_at < 1:
            return False
        self._read_at = now
        self.readings.append(Reading(self._steps, processes.resident_bytes(), self.gpu.in_use()))
        if len(self.readings) > _KEPT:  # the older half is thinned, so both a slow and a sudden leak show
            del self.readings[1 : _KEPT // 2 : 2]
        if self.on_reading and self._steps <= _EVERY_STEP_UNTIL:
            self.on_reading()
        return True

    def gpu_peak(self) -> int | None:
        """The framework may reset the allocator's own peak."""
        self._gpu_peak = max(self._gpu_peak, self.gpu.peak() or 0)
        return self._gpu_peak or None


def host_peak(of_children: bool = False) -> int | None:
    """Return the most bytes that this process has held, or the largest of its children that have ended."""
    if sys.platform == "win32":
        return None
    import resource

    usage = resource.getrusage(resource.RUSAGE_CHILDREN if of_children else resource.RUSAGE_SELF)
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
