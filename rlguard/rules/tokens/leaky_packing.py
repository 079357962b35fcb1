from collections.abc import Iterator

from rlguard.events import Leak
from rlguard.rules.base import Fault, Rule, Verified

RULE = Rule("leaky-packing", "warn", "batches", "Packed rows attend to each other")

_ROUNDING = 1e-3
"""Without a leak, a dense model gives the very same numbers."""
_ROUNDING_AMONG_EXPERTS = 0.1


@RULE.on(Leak)
def check(leak: Leak) -> Iterator[Fault | Verified]:
    if leak.change <= (_ROUNDING_AMONG_EXPERTS if leak.has_experts else _ROUNDING):
        yield Verified("packed rows do not see each other")
    elif leak.change > 0:  # NaN shows nothing
        attention = f" with {leak.attention} attention" if leak.attention else ""
        other = "" if "flash" in leak.attention else 'load the model with attn_implementation="flash_attention_2", or '
        yield Fault(
            RULE,
            what=f"changing one packed row has moved the model's output for the next by {leak.change:.1%}",
            cause=f"this model{attention} does not keep this batch's rows apart, so each has others as its context",
            fix=f"{other}switch off {leak.names.get('packing', 'packing')}",
            details={"change": leak.change},
            on_every_rank=True,
        )
