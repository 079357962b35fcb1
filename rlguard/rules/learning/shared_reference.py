from collections.abc import Iterator

from rlguard.events import Setup
from rlguard.rules.base import Fault, Rule, listing

RULE = Rule(
    "shared-reference",
    "warn",
    "steps",
    summary="The reference model is trained along with the policy",
    problem="The reference holds the policy's own parameters. get_peft_model changes a model in place, so the base "
    "that was given to it has the adapter too.",
    harm="Nothing holds the policy back. DPO's loss stays at 0.693 and its margins at 0, while the model drifts.",
    response="Warns before the first step. Layers that are shared and frozen are left alone.",
    advice="Load the reference separately. With an adapter, give no reference.",
    reports=("https://github.com/huggingface/trl/issues/1843",),
)


@RULE.on(Setup, needs=["shared_with_reference"])
def check(setup: Setup) -> Iterator[Fault]:
    if shared := setup.shared_with_reference:
        yield Fault(
            RULE,
            what=f"the reference model holds {len(shared)} of the {setup.trainable} tensors that are trained",
            cause=f"both use the same memory for {listing(shared, 1)}, so the reference moves with the policy",
            fix=setup.names.get("no_reference", "") * setup.has_adapter or "load the reference separately",
            on_every_rank=True,
        )
