"""How the rules about Weights say which model and which steps they mean."""

from rlguard.events import Weights
from rlguard.rules.base import Verified, counted


def after(weights: Weights) -> str:
    return f"after {counted(weights.steps, 'optimizer step')}"


def verified(weights: Weights, text: str) -> Verified:
    """A job may be killed, and a worker does not always learn that it has ended."""
    scope = [f"the {weights.role}"] * (weights.role != "model")
    scope += [f"last checked {after(weights)}"] * (weights.occasion != "end")
    return Verified(text, ", ".join(scope))
