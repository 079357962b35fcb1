"""What a training has measured and saved so far. Its events may come through several runs of one process."""

import math
import os
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

from rlguard.core import settings, sparing
from rlguard.core.curves import Curves
from rlguard.core.lifecycle.position import Position
from rlguard.events import EngineGap, Rollouts, Saved, Step
from rlguard.output import evidence
from rlguard.rules import curves

_RESPONSES = 4
_MOST_SAVES = 1000


class Past(Curves):
    def __init__(self, position: Position | None = None) -> None:
        """Only that of a training has a `position`."""
        super().__init__()
        self.position = position
        self.means: Mapping[str, float] = {}
        self.saves: deque[Saved] = deque(maxlen=_MOST_SAVES)

    @property
    def step(self) -> int | None:
        return self.position.step if self.position else None

    def see_rollouts(self, rollouts: Rollouts) -> None:
        self.means = {}  # in case a field fails
        step = self.step if rollouts.step is None else rollouts.step
        self.means = means = {curves.REWARD: _mean(rollouts.rewards or ())}
        if "extra_scores" in rollouts._given:
            parts = {**(rollouts.rewards_by_function or {}), **(rollouts.extra_scores or {})}
            means.update({f"{curves.PART}{name}": _mean(scores) for name, scores in parts.items()})
        self.add(step, means)

    def see_responses(self, rollouts: Rollouts) -> None:
        """An adapter calls this where these fields cost little."""
        values = {curves.ENTROPY: rollouts.entropy}
        values[curves.LENGTH] = _mean([each for each in rollouts.lengths or () if isinstance(each, (int, float))])
        values[curves.AT_LIMIT] = _mean([each == "length" for each in rollouts.stop_reasons or () if each is not None])
        self.add(self.step if rollouts.step is None else rollouts.step, values)

    def see_step(self, step: Step) -> None:
        if step.role != "critic":
            values = {curves.LOSS: step.loss, curves.GRADIENT: step.gradient_norm, curves.RATE: step.learning_rate}
            number = next((each for each in (step.step, self.step, step.number) if each is not None), None)
            self.add(number, values | {curves.SKIPPED: number if step.skipped else None})

    def see_gap(self, gap: EngineGap) -> None:
        self.add(self.step if gap.step is None else gap.step, {curves.GAP: gap.absolute_gap})

    def see_save(self, saved: Saved) -> None:
        self.saves.append(saved)
        self.add(saved.step, {curves.SAVED: saved.step})

    def forget_save(self, path: str) -> None:
        self.saves = deque((each for each in self.saves if each.path != path), maxlen=_MOST_SAVES)

    def see_ended_steps(self, ended: Sequence[tuple[int | None, Mapping[str, float]]]) -> None:
        """Each comes with the seconds of its phases."""
        self._waiting.extend((step, (curves.STEP_TIME,), (sum(spent.values()),)) for step, spent in ended)
        if self.position and (readings := self.position.memory.readings):
            self.add(ended[-1][0], {curves.HOST_MEMORY: readings[-1].host, curves.GPU_MEMORY: readings[-1].gpu})
        self.take_stock(ended=ended[-1][0])

    def saved_by(self, step: int) -> tuple[Saved | None, bool]:
        """A later save may have taken an earlier one's folder. A remote store is not asked."""
        latest = {each.path: each for each in self.saves}.values()
        earlier = [each for each in latest if each.step <= step]
        left = [each for each in earlier if "://" in each.path or all(map(os.path.exists, (each.path, *each.parts)))]
        return max(left, default=None), bool(earlier)

    def why_no_room(self, saved: Saved) -> str:
        return sparing.why_no_room(saved.path)

    def responses(self, rollouts: Rollouts) -> Sequence[Mapping[str, Any]]:
        if not (settings.active and settings.active.evidence and rollouts.ids):
            return ()
        known = [row for row, ids in enumerate(rollouts.ids) if ids is not None]
        return list(evidence.rows_of(rollouts, known[:: max(len(known) // _RESPONSES, 1)][:_RESPONSES], rank=None))


trainings: list[Past] = []
"""Those that are under way in this process, the innermost last."""


def _mean(values: Sequence[float]) -> float:
    if not math.isfinite(total := sum(values)):
        total = sum(values := [each for each in values if math.isfinite(each)])
    return total / len(values) if values else math.nan
