import math
import re
import statistics
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from rlguard.events import Rollouts
from rlguard.rules import curves
from rlguard.rules.base import Fault, Rule, quoted
from rlguard.rules.rewards import chance

RULE = Rule("reward-conflict", "warn", "rewards", "One reward has lost nearly all that it had, while another has risen")

_WINDOW = 10
_LEFT = 0.1
"""A reward has lost nearly all if this share of its best is left."""
_ERRORS = 4
"""One level is above another from so many standard errors on."""
_A_SCORE = re.compile("acc|correct|format|pass|success|.reward|.score|reward.|score.", re.I)
"""A number that has no weight may be anything, such as a count of errors. Only its name shows that it is a score."""
_A_COST = re.compile("penal|err|fail", re.I)


class Level(NamedTuple):
    mean: float
    error: float

    def is_above(self, other: "Level") -> bool:
        return self.mean - other.mean > _ERRORS * math.hypot(self.error, other.error)


class Peak(NamedTuple):
    step: int | None
    batch: int
    levels: Mapping[str, Level]
    """Those of all the rewards at that time."""
    responses: Sequence[Mapping[str, Any]]


class History:
    def __init__(self) -> None:
        self.step = self.batches = 0
        self.means: dict[str, deque[tuple[int, float]]] = defaultdict(lambda: deque(maxlen=chance.KEPT))
        self.peaks: dict[str, Peak] = {}
        self.reported: set[str] = set()

    def since(self, peak: Peak, name: str) -> list[float]:
        """Return a reward's means, from the first of the batches that made the peak."""
        return [mean for batch, mean in self.means[name] if batch > peak.batch - _WINDOW]


@RULE.on(Rollouts, remembers=History, needs=["extra_scores"])
def check(rollouts: Rollouts, history: History) -> Iterator[Fault]:
    if not (rollouts.rewards_by_function or rollouts.extra_scores):
        return
    if (rollouts.step or history.step) < history.step:  # train() was called again
        vars(history).update(vars(History()))
    history.step = rollouts.step or history.step
    history.batches += 1
    levels = {}
    for curve, mean in rollouts.past.means.items():
        if curve != curves.REWARD and not math.isnan(mean):
            name = curve.removeprefix(curves.PART)
            (means := history.means[name]).append((history.batches, mean))
            if len(means) >= _WINDOW:
                levels[name] = _level([means[at][1] for at in range(-_WINDOW, 0)])
    for name in [name for name in levels if name not in history.reported and _is_meant_to_rise(name, rollouts)]:
        peak, now = history.peaks.get(name), levels[name]
        if peak is None or now.mean > peak.levels[name].mean:
            history.peaks[name] = Peak(rollouts.step, history.batches, levels, rollouts.past.responses(rollouts))
        elif (
            _has_lost_it(peak.levels[name], now)
            and (risen := _risen(name, peak, levels, rollouts))
            # A rare reward comes and goes, and the best of many windows is partly luck.
            and chance.has_dropped(history.since(peak, name))
            and chance.has_risen(history.since(peak, risen))
        ):
            history.reported.add(name)
            yield _fault(name, risen, peak, levels, rollouts)


def _level(window: Sequence[float]) -> Level:
    mean = statistics.fmean(window)
    return Level(mean, math.sqrt(sum((each - mean) ** 2 for each in window) / (_WINDOW - 1) / _WINDOW))


def _is_meant_to_rise(name: str, rollouts: Rollouts) -> bool:
    if name in (rollouts.rewards_by_function or {}) and (weight := (rollouts.reward_weights or {}).get(name, 1)):
        return weight > 0
    return bool(_A_SCORE.search(name)) and not _A_COST.search(name)


def _has_lost_it(best: Level, now: Level) -> bool:
    """A penalty never had anything, however it grows."""
    return now.mean <= _LEFT * best.mean and best.is_above(Level(0.0, 0.0))


def _risen(fallen: str, peak: Peak, levels: Mapping[str, Level], rollouts: Rollouts) -> str:
    """One that was always 0 at the peak may belong to another task, whose prompts have only now come."""
    rivals = (name for name in levels if name != fallen and name in peak.levels and any(peak.levels[name]))
    gains = {
        name: levels[name].mean - peak.levels[name].mean for name in rivals if levels[name].is_above(peak.levels[name])
    }
    return max((name for name in gains if _is_meant_to_rise(name, rollouts)), key=gains.__getitem__, default="")


def _fault(fallen: str, risen: str, peak: Peak, levels: Mapping[str, Level], rollouts: Rollouts) -> Fault:
    def change(name: str) -> str:
        return f"from {peak.levels[name].mean:.3g} to {levels[name].mean:.3g}"

    lost, won = quoted([fallen]), quoted([risen])
    since = "its best" if peak.step is None else f"step {peak.step}"
    return Fault(
        RULE,
        what=f"since {since}, the reward {lost} has fallen {change(fallen)}, while {won} has risen {change(risen)}",
        cause=f"the policy has given up the one and gained the other; each figure is the mean of {_WINDOW} batches",
        fix=f"if {lost} is the goal, read some responses, and give {won} less weight or only where {lost} is earned",
        details={"fallen": fallen, "risen": risen, "since": peak.step},
        examples=[*peak.responses, *rollouts.past.responses(rollouts)],
        variant=fallen,
        on_every_rank=True,
    )
