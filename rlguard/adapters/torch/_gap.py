"""Measures the gap between the inference engine's log-probs and the trainer's, for an EngineGap.

It also measures that between the policy's and the reference's, for a ReferenceGap.
"""

from typing import Any

_NEAR_TEMPERATURES = (0.5, 1.1)
"""An engine may report log-probs from before the temperature. Up to here, that stays far below the rule's limits."""


def between(engine: Any, trainer: Any, mask: Any) -> dict[str, float | None]:
    return of_differences((engine - trainer)[mask.bool()])


def of_differences(differences: Any) -> dict[str, float | None]:
    """Return both gaps. The absolute one is None where a trainer takes the engine's log-probs for its own."""
    differences = differences.float()
    absolute = float(differences.abs().mean())
    return {"log_prob_gap": float(differences.mean()), "absolute_gap": absolute or None}


def to_the_reference(policy: Any, reference: Any, mask: Any) -> dict[str, Any]:
    """The estimate is never negative, so that the tokens' differences do not cancel out."""
    differences = (reference - policy)[mask.bool()].float()
    return {"kl": float((differences.exp() - differences - 1).mean()), "tokens": len(differences)}


def is_plain(settings: Any) -> bool:
    """Cutting off the tail raises the engine's log-probs by as much as it likes."""

    def given(name: str, default: float) -> float:
        value = getattr(settings, name, None)
        return default if value is None else float(value)

    whole = given("top_k", 0) <= 0 and given("top_p", 1) >= 1 and given("min_p", 0) <= 0
    near = _NEAR_TEMPERATURES[0] <= given("temperature", 1) <= _NEAR_TEMPERATURES[1]
    return whole and near and given("repetition_penalty", 1) == 1
