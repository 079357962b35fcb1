import math
import statistics
import time
from collections import deque
from collections.abc import Iterator, Sequence

from rlguard.events import Rollouts
from rlguard.rules.base import Chain, Fault, Rule, Symptom
from rlguard.rules.rewards import flat_batch, groups
from rlguard.rules.rewards.streak import Streak

PATIENCE = 10
CHANCE = 1e-4
"""Shared out over the batches that had a signal, as a streak may start after each."""
HOPELESS = 50
"""Batches. A filter that has kept no group of so many will not fill a whole batch in any useful time."""
TOP = 0.9
"""A streak whose mean is this far up the range of the rewards so far has mastered the task."""

RULE = Rule("no-signal", "warn", "rewards", "Step after step has nothing to learn from")


class History:
    def __init__(self) -> None:
        self.streak = Streak()
        self.live = self.tied = 0
        """Groups, before the present streak."""
        self.flat = 0
        """Groups, in it."""
        self.live_batches = self.relapses = 0
        self.live_at = 0.0
        self.reported = False
        self.lowest, self.highest = math.inf, -math.inf
        """Of the rewards in the batches that had a signal."""
        self.flat_means: deque[float] = deque(maxlen=PATIENCE)
        self.since_the_top = PATIENCE
        """Batches. A streak that was at the top starts anew as it leaves it, which gives `collapse` its time."""

    def had_a_signal(self, rollouts: Rollouts) -> None:
        first: dict[object, float] = {}
        differing = set()
        for group, reward in zip(rollouts.groups, rollouts.rewards, strict=True):
            if first.setdefault(group, reward) != reward:
                differing.add(group)
            if -math.inf < reward < self.lowest:
                self.lowest = reward
            if self.highest < reward < math.inf:
                self.highest = reward
        live = len(differing) or len(first)
        self.live, self.tied = self.live + live, self.tied + self.flat + len(first) - live
        self.live_batches, self.relapses = self.live_batches + 1, self.relapses + self.reported
        self.flat, self.reported, self.live_at = 0, False, time.time()
        self.flat_means.clear()
        self.since_the_top = PATIENCE

    def is_at_the_top(self) -> bool:
        top = self.lowest + TOP * (self.highest - self.lowest)
        return self.lowest < self.highest and bool(self.flat_means) and statistics.fmean(self.flat_means) >= top

    def is_unlikely(self) -> bool:
        """Return the chance of so many tied groups in a row, by Laplace's rule of succession."""
        if not self.live:
            return True
        tied, total = self.tied + 1, self.tied + self.live + 2
        chance = math.lgamma(tied + self.flat) - math.lgamma(tied) + math.lgamma(total) - math.lgamma(total + self.flat)
        return chance < math.log(CHANCE / self.live_batches)


@RULE.on(Rollouts, remembers=History, needs=["rewards", "groups"])
def check(rollouts: Rollouts, history: History) -> Iterator[Fault]:
    flat = _is_flat(rollouts) and not rollouts.users_code
    steps = history.streak.observe(flat, rollouts.step)
    if not flat:
        history.had_a_signal(rollouts)
        return
    history.flat += len(set(rollouts.groups))
    if rewards := _finite(rollouts.rewards):
        history.flat_means.append(statistics.fmean(rewards))
    history.since_the_top = 0 if history.is_at_the_top() else history.since_the_top + 1
    certain = steps and not history.live and flat_batch.groups_of_one(rollouts)
    if not certain and (steps < PATIENCE or not history.is_unlikely()):
        return
    setting = flat_batch.from_settings(rollouts)
    if not setting and history.since_the_top < PATIENCE:
        yield from () if history.since_the_top else [_mastered(steps, history)]
        return
    history.reported = True
    cause, fix = setting or flat_batch.from_responses(rollouts)
    yield Fault(
        RULE,
        what=f"{f'{steps} steps in a row' if steps > 1 else 'a step'} had no learning signal",
        cause=cause,
        fix=fix,
        variant=f"relapse {history.relapses}" if history.relapses else "",
        chain=Chain(
            explains=[Symptom.NO_GRADIENT], symptom=None if setting else Symptom.FLAT_REWARDS, since=history.live_at
        ),
    )


def filter_keeps_nothing(discarded: int, setting: str, cause: str, fix: str, *, endless: bool = False) -> Fault:
    return Fault(
        RULE,
        what=f"{setting} has discarded {discarded} groups in a row" + (", and sampling has no end" if endless else ""),
        cause=cause,
        fix=fix,
        default="raise" if endless else "warn",
        variant="filter",
    )


def _mastered(steps: int, history: History) -> Fault:
    mean = statistics.fmean(history.flat_means)
    return Fault(
        RULE,
        what=f"the task looks mastered: in {steps} steps in a row, groups were tied, on average near the best reward",
        cause=f"the mean reward is {mean:.3g}, of a range so far from {history.lowest:.3g} to {history.highest:.3g}",
        fix="end the run, or go on with harder prompts",
        variant="mastered",
        routine=True,
    )


def _finite(rewards: Sequence[float]) -> Sequence[float]:
    return rewards if math.isfinite(sum(rewards)) else [each for each in rewards if math.isfinite(each)]


def _is_flat(rollouts: Rollouts) -> bool:
    if rollouts.all_masked:
        return True
    if rollouts.any_advantage is False:
        # A batch with no usable reward is `non-finite-reward`.
        return rollouts.no_loss_tokens or (not rollouts.other_signal and bool(groups.usable(rollouts)))
    # One group with a signal settles it, and nearly always the first is one.
    if groups.starts_with_a_signal(rollouts):
        return False
    # Rounding may give tied rewards an advantage, which is no signal.
    return _all_tied(rollouts) and not rollouts.other_signal


def _all_tied(rollouts: Rollouts) -> bool:
    compared = groups.usable(rollouts)
    if compared and rollouts.baseline == "batch":
        compared = [[row for rows in compared for row in rows]]
    if not compared or not all(groups.tied(rollouts, [rows]) for rows in compared):
        return False
    # Any other estimator may make something of equal rewards, so its result decides.
    return rollouts.baseline in ("group", "batch") or (rollouts.advantages is not None and not any(rollouts.advantages))
