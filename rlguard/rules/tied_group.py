from collections.abc import Callable, Sequence

from rlguard.rules.base import Fault, Repair, Rule, counted

RULE = Rule(
    "tied-group",
    "warn",
    summary="Equal rewards get a false advantage",
    problem="When all responses to a prompt score the same, their advantage should be 0. In float32 their mean can "
    "be off by a rounding error, which is then divided by a standard deviation near 0.",
    harm="Eight rewards of 0.7 each get an advantage of 0.056, so the model is pushed by noise.",
    response="Warns when such an advantage exceeds 0.0001. With RLGUARD_RULES=tied-group=fix it sets the group's "
    "advantages to 0. That is not the default, because it changes the bits of a run that many would call healthy.",
    advice="Set tied-group=fix, use rewards that float32 holds exactly (0, 0.5, 1), or switch off scaling by the "
    "standard deviation.",
)

NOISE = 1e-4
"""Unscaled rounding errors stay below this, and move no weight that matters."""


def check(
    rows: Sequence[int], sizes: Sequence[float], *, setting: str, zero: Callable[[list[int]], None]
) -> Fault | None:
    """`rows` belong to tied groups, and `sizes` are the magnitudes of their advantages."""
    false = [row for row, size in zip(rows, sizes, strict=True) if size > NOISE]
    if not false:
        return None
    return Fault(
        RULE,
        what=f"{counted(len(false), 'response')} with tied rewards got an advantage of up to {max(sizes):.2g}, not 0",
        rows=false,
        cause="float32 rounding in the group's mean, divided by a standard deviation near 0",
        fix=f"set RLGUARD_RULES=tied-group=fix, or {setting}",
        repair=Repair(lambda: zero(false), "set those advantages to 0"),
    )
