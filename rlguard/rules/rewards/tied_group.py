from collections.abc import Iterator

from rlguard.events import Rollouts
from rlguard.rules.base import Fault, Rule, counted
from rlguard.rules.repairs import Remedy, Request
from rlguard.rules.rewards import groups

RULE = Rule("tied-group", "warn", "rewards", "Equal rewards get a false advantage")

NOISE = 1e-4
"""Unscaled rounding errors stay below this, and move no weight that matters."""


@RULE.on(Rollouts, needs=["rewards", "groups"])
def check(rollouts: Rollouts) -> Iterator[Fault]:
    if len(set(rollouts.rewards)) == len(rollouts.rewards):
        return
    tied = [row for rows in groups.tied(rollouts, groups.by_id(rollouts.groups)) for row in rows]
    # With any other baseline, or from a KL term in the rewards, a tied group may have true advantages.
    if not tied or rollouts.baseline != "group":
        return
    if (advantages := rollouts.advantages_before_kl if rollouts.kl_in_reward else rollouts.advantages) is None:
        return
    sizes = {row: abs(value) for row in tied if (value := advantages[row]) and abs(value) > NOISE}
    if not sizes:
        return
    scaling = rollouts.names.get("no_scaling")
    yield Fault(
        RULE,
        what=f"{counted(len(sizes), 'response')} with tied rewards got an advantage of up to "
        f"{max(sizes.values()):.2g}, not 0",
        rows=sorted(sizes),
        cause="float32 rounding in the group's mean" + (", divided by a standard deviation near 0" if scaling else ""),
        fix="set RLGUARD_RULES=tied-group=fix" + (f", or {scaling}" if scaling else ""),
        repair=Request(Remedy.ZERO, sorted(sizes), "set those advantages to 0"),
    )
