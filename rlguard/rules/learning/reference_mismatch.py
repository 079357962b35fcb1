import math
from collections.abc import Iterator

from rlguard.events import Reason, ReferenceGap
from rlguard.rules.base import Fault, Rule

RULE = Rule("reference-mismatch", "warn", "steps", "The policy differs from its own reference before any update")

_ROUNDING = 0.01
"""Rounding in 16 bits gives a divergence of a few thousandths at most."""
_NOISE = 0.1
"""It moves one token's log-prob by up to this much, which averages out over many."""


@RULE.on(ReferenceGap)
def check(gap: ReferenceGap) -> Iterator[Fault]:
    if math.isfinite(gap.kl) and abs(gap.kl) > _ROUNDING + _NOISE / math.sqrt(max(gap.tokens, 1)) and gap.same_weights:
        yield Fault(
            RULE,
            f"before any update, the policy is {abs(gap.kl):.2g} nats a token from a reference with the same weights",
            *_reason(gap),
            details={"kl": gap.kl},
            on_every_rank=True,
        )


def _reason(gap: ReferenceGap) -> Reason:
    if not gap.dropout:
        cause = "the two are run in different ways, so the KL term or the margin does not start at 0"
        return Reason(cause, "compare their types, quantisation and attention, and any patch that only one has")
    switch = gap.names.get("no_dropout", "set the dropout to 0 in the model's config")
    fixes = [switch if kind == "layers" else f"set {kind} to 0 in the model's config" for kind in gap.dropout]
    cause = f"dropout of {max(gap.dropout.values()):g} is at work in the policy, so its log-probs are noisy"
    return Reason(cause, ", and ".join(fixes))
