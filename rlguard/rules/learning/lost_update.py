from collections.abc import Iterator

from rlguard.events import Weights
from rlguard.rules.base import Chain, Fault, Rule, Symptom

STEPS = 5
"""Rounding has no memory, so a few steps at the full rate show all of it."""
LEAST_KEPT = 0.1

RULE = Rule("lost-update", "warn", "steps", "Half-precision weights round the update away", is_one_finding=True)


@RULE.on(Weights, needs=["kept"], first=True)
def check(weights: Weights) -> Iterator[Fault]:
    measured = weights.full_rate_steps >= STEPS or weights.occasion == "end"
    if measured and weights.kept is not None and weights.kept < LEAST_KEPT:
        yield Fault(
            RULE,
            what=f"the {weights.role}'s weights keep {weights.kept:.1%} of each update",
            cause=f"they are {weights.half_precision} with no float32 copy, which rounds away most steps at a learning "
            f"rate of {weights.highest_rate:g}",
            fix="load the model in float32 and train with mixed precision, or raise the learning rate",
            details={"kept": weights.kept},
            on_every_rank=True,
            chain=Chain(explains=[Symptom.NO_MOVEMENT]),
        )
