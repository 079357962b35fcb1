import math
from collections.abc import Callable, Hashable, Sequence

from rlguard.rules import groups
from rlguard.rules.base import Fault, Repair, Rule, counted

RULE = Rule(
    "non-finite-reward",
    "fix",
    summary="A reward is NaN or infinite",
    problem="A reward function returns NaN or an infinity. In TRL only infinities count, because NaN and None are "
    "its own way to say 'no score'.",
    harm="One such value makes a group's or a batch's advantages NaN, and then the weights. "
    "The logged loss can stay at 0.0 throughout.",
    response="In TRL, treats the value as if the function had returned None. In verl and SkyRL, gives the whole "
    "group no advantage, since a lone 0 would give its siblings a false one. Other groups get what they would "
    "have got without it. The step's logged mean reward counts the replaced rewards as 0.",
    advice="Return a finite penalty from the reward function. Look for a division by zero or a log of 0 in it.",
)


def unscored(rows: Sequence[int], size: int, function: str, apply: Callable[[], None]) -> Fault:
    return _fault(rows, size, f"the reward function {function}", Repair(apply, "treated as unscored, like None"))


def check_groups(
    scores: Sequence[float], ids: Sequence[Hashable], source: str, neutralise: Callable[[list[int]], None] | None
) -> Fault | None:
    """`neutralise` receives every row of the groups that have such a reward."""
    if math.isfinite(sum(scores)):
        return None
    bad = [row for row, score in enumerate(scores) if not math.isfinite(score)]
    spoiled = groups.by_id(ids)
    spoiled = [rows for rows in spoiled if not all(math.isfinite(scores[row]) for row in rows)]
    rows = sorted(row for group in spoiled for row in group)
    done = f"gave {counted(len(spoiled), 'group')} ({counted(len(rows), 'row')}) no advantage"
    return (
        _fault(bad, len(scores), source, Repair(lambda: neutralise(rows), done) if neutralise else None)
        if bad
        else None
    )


def _fault(rows: Sequence[int], size: int, source: str, repair: Repair | None) -> Fault:
    return Fault(
        RULE,
        what=f"{len(rows)} of {size} rewards are not finite",
        rows=rows,
        cause=f"{source} returned an infinity or NaN",
        fix=f"return a finite number from {source}",
        repair=repair,
        variant=source,
    )
