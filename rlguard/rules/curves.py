"""Names the curves of a run."""

REWARD, LENGTH, AT_LIMIT, ENTROPY = "reward", "length", "share at the limit", "entropy"
LOSS, GRADIENT, RATE, GAP = "loss", "gradient norm", "learning rate", "engine gap"
STEP_TIME, HOST_MEMORY, GPU_MEMORY = "step time", "host memory", "GPU memory"
SKIPPED, SAVED = "skipped", "saved"
"""These two have the step itself as their value, and only at such steps."""
PART = "reward/"
"""The curve of each reward function, and of each further score, has this before its name."""
