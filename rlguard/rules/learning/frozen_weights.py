from collections.abc import Iterator

from rlguard.events import Setup, Weights
from rlguard.rules.base import Chain, Fault, Rule, Symptom, Verified, counted
from rlguard.rules.learning import outcome

PATIENCE = 10
LONG_PATIENCE = 200
"""For a standstill that may be meant, or be chance. One batch of rollouts can take dozens of optimizer steps."""

RULE = Rule("frozen-weights", "warn", "steps", "Nothing is trainable, or no weight moves", is_one_finding=True)


@RULE.on(Setup, needs=["trainable"])
def check_setup(setup: Setup) -> Iterator[Fault]:
    if setup.trainable != 0:
        return
    cause, fix = "requires_grad is False for every parameter", "set it to True for those that should learn"
    if setup.has_adapter:
        cause += ", also the adapter's, as PeftModel.from_pretrained leaves them by default"
        fix = "load the adapter with is_trainable=True"
    yield Fault(
        RULE,
        what="the model has nothing to train",
        cause=cause,
        fix=setup.names.get("unfreeze", fix),
        default="raise",
        on_every_rank=True,
        chain=Chain(explains=[Symptom.NO_GRADIENT, Symptom.NO_MOVEMENT]),
    )


@RULE.on(Weights)
def check(weights: Weights) -> Iterator[Fault | Verified]:
    yield outcome.verified(weights, "weights moved" if weights.moved and weights.finite else "")
    applied = weights.steps - weights.skipped
    if weights.moved is not False or not weights.finite or not applied:
        return
    ended, waited = weights.occasion == "end", applied >= LONG_PATIENCE
    due = weights.full_rate_steps >= (1 if ended else PATIENCE)
    symptom = None
    if weights.highest_rate == 0 and weights.base_rate:
        # A warm-up starts at 0, and verl's holds each rate for a whole batch.
        due = waited or (ended and applied >= PATIENCE and not weights.from_rewards)
        cause = f"the schedule has kept the learning rate at 0, not {weights.base_rate:g}"
        fix = "check the schedule's warm-up and its total number of steps"
    elif weights.highest_rate == 0:
        cause, fix = "the learning rate is 0", "set it above 0"
    elif weights.any_gradient is False:
        due = due and (ended or waited or not weights.from_rewards)
        cause, symptom = "the gradient was 0 in every step", Symptom.NO_GRADIENT
        fix = f"check the {'advantages' if weights.from_rewards else 'labels'}, and that the loss reaches those weights"
    else:
        rate = "" if weights.highest_rate is None else f" at a learning rate of up to {weights.highest_rate:g}"
        cause, symptom = f"the optimizer changed none of them{rate}", Symptom.NO_MOVEMENT
        fix = "check that it holds this model's parameters, and raise the learning rate"
    if due:
        yield Fault(
            RULE,
            what=f"no weight of the {weights.role} has moved in {counted(applied, 'step')}",
            cause=cause,
            fix=fix,
            on_every_rank=True,
            variant="standstill",
            chain=Chain(symptom=symptom),
        )
