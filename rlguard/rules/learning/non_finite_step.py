import math
import time
from collections.abc import Iterator
from dataclasses import dataclass

from rlguard.events import Step, Weights
from rlguard.rules.base import Chain, Fault, Rule, Symptom, Verified, counted
from rlguard.rules.learning import outcome
from rlguard.rules.repairs import Remedy, Request

PATIENCE = 5
SCALER_PATIENCE = 50
"""A scaler halves its scale at each overflow, and none starts above 2^32."""

RULE = Rule(
    "non-finite-step", "fix", "steps", "A gradient, a loss or the weights are NaN or infinite", is_one_finding=True
)

_SEARCH = "look for a division by zero, a log of 0 or an overflow in the model and the loss, or lower the learning rate"


@dataclass
class BadSteps:
    length: int = 0
    sound_at: float = 0.0


@RULE.on(Step, remembers=dict, needs=["gradient_norm"], only_faults=True)
def check(step: Step, streaks: dict[str, BadSteps]) -> Iterator[Fault]:
    norm, loss = step.gradient_norm, step.loss
    if norm is None:
        return
    if step.role not in streaks or step.number == 1:  # a trainer may train again, as in a search
        streaks[step.role] = BadSteps()
    streak, bad_loss = streaks[step.role], loss is not None and not math.isfinite(loss)
    streak.sound_at = max(streak.sound_at, step.sound_at)
    if math.isfinite(norm) or step.gradient == "sound":
        streak.length, streak.sound_at = 0, time.time()
        if math.isinf(norm):
            yield _clipped_to_nothing(step)
        elif bad_loss and math.isfinite(norm):
            yield _only_the_loss(step)
        return
    streak.length += 1
    hopeless = streak.length >= (SCALER_PATIENCE if step.scaled else PATIENCE)
    if step.scaled and not hopeless:
        return
    fault = Fault(
        RULE,
        what=f"the {step.role}'s gradient is {'too large' if step.gradient == 'huge' else 'not finite'}",
        where=_where(step),
        cause="the loss is not finite either, so it arose in the forward pass" if bad_loss else _backward(step),
        fix=_SEARCH,
        on_every_rank=True,
        variant=step.role,
        chain=Chain(symptom=Symptom.NAN_GRADIENT, since=streak.sound_at),
    )
    if math.isinf(norm) and step.gradient != "huge" and not bad_loss:
        fault.what = f"the norm of the {step.role}'s gradient is infinite"
    if hopeless:
        fault.what += f" in {streak.length} steps in a row"
        fault.default, fault.variant = "raise", f"{fault.variant} streak"
    elif step.skipped:
        fault.what += ", and the trainer has skipped the step; further ones are counted"
        fault.default = "warn"
    elif step.can_skip:
        fault.what += "; further ones are counted"
        fault.repair = Request(Remedy.SKIP, (), "skipped the step")
    elif step.skipped is None:
        fault.default = "warn"
    else:
        fault.what += ", and the step cannot be skipped on every rank"
        fault.default = "raise"
    yield fault


@RULE.on(Weights, first=True)
def check_weights(weights: Weights) -> Iterator[Fault | Verified]:
    by_scaler = f", {weights.skipped_by_scaler} by the loss scaler" if weights.skipped_by_scaler else ""
    skips = f"{weights.skipped} of {weights.steps} steps skipped{by_scaler}"
    yield outcome.verified(weights, f"weights finite; {skips}" if weights.finite and weights.steps else "")
    if weights.finite is False:
        cause, fix = _ruin(weights)
        yield Fault(
            RULE,
            what=f"the {weights.role}'s weights are not finite"
            + (", and a save is due" if weights.occasion == "save" else ""),
            where=outcome.after(weights) + (f"; in {weights.ruined}" if weights.ruined else ""),
            cause=cause,
            fix=fix,
            default="raise",
            on_every_rank=True,
            variant="weights",
            chain=Chain(explains=[Symptom.NAN_GRADIENT]),
        )
    elif weights.occasion == "end" and 0 < weights.steps == weights.skipped_by_scaler < SCALER_PATIENCE:
        yield Fault(
            RULE,
            what=f"the loss scaler has skipped every one of the {weights.role}'s {counted(weights.steps, 'step')}",
            cause="the scaled gradient was never finite, so the weights are those that the run began with",
            fix=f"train in bfloat16 or for more steps, as a scaler halves its scale at each; or {_SEARCH}",
            default="warn",
            on_every_rank=True,
            variant="all skipped",
            chain=Chain(symptom=Symptom.NAN_GRADIENT),
        )


def _where(step: Step) -> str:
    return f"optimizer step {step.number} of this job" if step.step is None and step.number else ""


def _backward(step: Step) -> str:
    known = "" if step.loss is None else ", while this rank's loss is finite"
    if step.gradient == "huge":
        return f"its values are finite, but their norm overflows{known}"
    if step.gradient_norm == math.inf:
        return f"a value is infinite, or so large that the norm overflows{known}"
    return f"its norm is {step.gradient_norm}{known}"


def _clipped_to_nothing(step: Step) -> Fault:
    return Fault(
        RULE,
        what=f"the {step.role}'s gradient is too large, and clipping has made it 0; further ones are counted",
        where=_where(step),
        cause="its values are finite, but their norm overflows",
        fix="look for a division by a tiny number or an exponential in the loss, or lower the learning rate",
        default="warn",
        on_every_rank=True,
        variant="overflow",
    )


def _only_the_loss(step: Step) -> Fault:
    return Fault(
        RULE,
        what=f"the loss is {step.loss}, but the gradient is finite and the step is sound; further ones are counted",
        where=_where(step),
        cause="a term that has no gradient is not finite, as the mean over a micro-batch with no loss token is",
        fix="look for rows whose labels are all masked",
        default="warn",
        variant="loss",
        chain=Chain(symptom=Symptom.NAN_LOSS),
    )


def _ruin(weights: Weights) -> tuple[str, str]:
    resume = "resume from an earlier checkpoint"
    if not weights.finite_at_start:
        on_purpose = (
            "; if that NaN is meant, make it a buffer with persistent=False" if weights.trained_are_finite else ""
        )
        return "they were already so when the run began", f"load a sound checkpoint{on_purpose}"
    if weights.trained_are_finite:
        return "the trained tensors are finite, and this one is not among them", "look at the code that writes to it"
    if weights.bad_update:
        return "a gradient that was not finite has been applied", f"{resume}, and {_SEARCH}"
    if weights.half_precision == "float16" and weights.adam:
        cause = "they are float16 under Adam, whose epsilon and squared gradients are too small for that type"
        return cause, "load the model in float32 or bfloat16"
    return "they were finite when the run began", f"{resume}, and lower the learning rate"
