from collections.abc import Iterator

from rlguard.events import Rollouts
from rlguard.rules import groups
from rlguard.rules.base import Fault, Rule
from rlguard.rules.streak import Streak

PATIENCE = 10
HOPELESS = 50
"""Batches. A filter that has kept no group of so many will not fill a whole batch in any useful time."""

RULE = Rule(
    "no-signal",
    "warn",
    "rewards",
    summary="Step after step has nothing to learn from",
    problem="Every group's rewards are tied, or every completion is cut off and masked. Or a filter "
    "discards every group, and sampling goes on without end.",
    harm="The run uses its GPUs and learns nothing. Online DPO trains on 'the first sample wins'.",
    response=f"Warns after {PATIENCE} such steps in a row; single ones are normal. Runs that may learn from something "
    "else, such as a teacher or a loss of your own, are left alone. A filter that keeps nothing of "
    f"{PATIENCE} batches gets the warning too. verl's would never end, so there it stops the run after {HOPELESS} "
    "batches and two passes over the dataset.",
    advice="Check the reward function on a few real completions, use easier or harder prompts, "
    "or allow longer completions.",
    reports=("https://github.com/huggingface/trl/issues/3452", "https://github.com/huggingface/trl/issues/6219"),
)


@RULE.on(Rollouts, remembers=Streak)
def check(rollouts: Rollouts, streak: Streak) -> Iterator[Fault]:
    reason = _cause_and_fix(rollouts)
    steps = streak.observe(reason is not None and not rollouts.users_code, rollouts.step)
    if reason and steps >= PATIENCE:
        yield Fault(RULE, what=f"{steps} steps in a row had no learning signal", cause=reason[0], fix=reason[1])


def filter_keeps_nothing(discarded: int, setting: str, cause: str, fix: str, *, endless: bool = False) -> Fault:
    return Fault(
        RULE,
        what=f"{setting} has discarded {discarded} groups in a row" + ", and sampling has no end" * endless,
        cause=cause,
        fix=fix,
        default="raise" if endless else "warn",
        variant="filter",
    )


def _cause_and_fix(rollouts: Rollouts) -> tuple[str, str] | None:
    if rollouts.all_masked:
        fix = f"raise {rollouts.names['max_length']}, or switch off {rollouts.names['mask_truncated']}"
        return "every completion was masked out of the loss", fix
    if _all_tied(rollouts) and not rollouts.other_signal:
        fix = "check the reward function, and the prompts' difficulty"
        return "all responses to each prompt got the same reward", fix
    return None


def _all_tied(rollouts: Rollouts) -> bool:
    # One group with a signal settles it, and nearly always the first is one.
    if groups.starts_with_a_signal(rollouts):
        return False
    compared = groups.usable(rollouts)
    if compared and rollouts.baseline == "batch":
        compared = [[row for rows in compared for row in rows]]
    if not compared or not all(groups.tied(rollouts, [rows]) for rows in compared):
        return False
    # Any other estimator may make something of equal rewards, so its result decides.
    return rollouts.baseline in ("group", "batch") or (rollouts.advantages is not None and not any(rollouts.advantages))
