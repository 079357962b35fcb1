"""Names the curves of a run."""

from collections.abc import Iterable

REWARD, LENGTH, AT_LIMIT, ENTROPY = "reward", "length", "share at the limit", "entropy"
LOSS, GRADIENT, RATE, GAP = "loss", "gradient norm", "learning rate", "engine gap"
STEP_TIME, HOST_MEMORY, GPU_MEMORY = "step time", "host memory", "GPU memory"
SKIPPED, SAVED = "skipped", "saved"
"""These two have the step itself as their value, and only at such steps."""
PART = "reward/"
"""The curve of each reward function, and of each further score, has this before its name."""


def rewards_among(names: Iterable[str]) -> list[str]:
    """The whole reward comes before its parts."""
    return sorted(name for name in names if name == REWARD or name.startswith(PART))
