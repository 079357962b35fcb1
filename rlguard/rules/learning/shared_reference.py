from collections.abc import Iterator

from rlguard.events import Setup
from rlguard.rules.base import Fault, Rule, listing

RULE = Rule("shared-reference", "warn", "steps", "The reference model is trained along with the policy")


@RULE.on(Setup, needs=["shared_with_reference"])
def check(setup: Setup) -> Iterator[Fault]:
    if shared := setup.shared_with_reference:
        yield Fault(
            RULE,
            what=f"the reference model holds {len(shared)} of the {setup.trainable} tensors that are trained",
            cause=f"both use the same memory for {listing(shared, 1)}, so the reference moves with the policy",
            fix=(setup.names.get("no_reference", "") if setup.has_adapter else "") or "load the reference separately",
            on_every_rank=True,
        )
