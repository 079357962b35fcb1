"""The rules about Weights say with these which model and which steps they mean."""

from rlguard.events import Weights
from rlguard.rules.base import Verified, counted


def after(weights: Weights) -> str:
    if not weights.steps:  # the trainer may have taken some out of sight
        return "before rlguard had seen an optimizer step"
    return f"after {counted(weights.steps, 'optimizer step')} of this job"


def verified(weights: Weights, text: str) -> Verified:
    """A job may be killed, and a worker does not always learn that it has ended."""
    whose = weights.trainer or f"the {weights.role}"
    return Verified(text, whose if weights.occasion == "end" else f"{whose}, last checked {after(weights)}")
