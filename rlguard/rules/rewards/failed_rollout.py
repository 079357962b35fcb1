from collections import Counter
from collections.abc import Sequence

from rlguard.rules.base import Fault, Rule, listing
from rlguard.rules.rewards.non_finite_reward import OUTAGE

RULE = Rule("failed-rollout", "warn", "generation", "A sample failed, and the framework went on without it")

MEND = "mend the code at that place, or catch the error there and return the reward that you mean"
INSTALLED = ", of an installed package"
"""How a cause ends if no code of the user's was on the way to it."""


def is_hopeless(failed_steps: int, has_succeeded: bool) -> bool:
    """Return whether to stop after so many steps in a row in which every sample has failed."""
    return failed_steps >= (OUTAGE if has_succeeded else 1)


def found(
    causes: Sequence[str], size: int | None, effect: str, *, fatal: bool, fix: str = MEND, where: str = ""
) -> Fault:
    """Describe failed samples, with one of the `causes` for each. `size` counts those that were tried, if known."""
    counts = Counter(causes)
    share = f"{len(causes)} of {size} samples" if size else "a sample" if len(causes) == 1 else f"{len(causes)} samples"
    if fix == MEND and all(cause.endswith(INSTALLED) for cause in counts):
        fix = "look at what that line reads, and check the rows and the settings that it gets"
    return Fault(
        RULE,
        what=f"{share} failed; {effect}",
        where=where,
        cause=listing([f"{cause} ({count} times)" if count > 1 else cause for cause, count in counts.most_common()]),
        fix=fix,
        details={"failed": len(causes), "causes": dict(counts.most_common(10))},
        default="raise" if fatal else "warn",
        variant=counts.most_common(1)[0][0],
        samples=[{}] * len(causes),
    )
