"""Names the phases of a run, and words a place in it, a time and a size."""

STARTING, LOADING, GENERATING, SCORING = "starting", "loading data", "generating", "scoring"
LOG_PROBS, UPDATING, SYNCING = "computing log-probs", "updating", "syncing weights"
EVALUATING, SAVING, ENDING_AN_EPOCH = "evaluating", "saving", "ending an epoch"
TRAINING = "training"
"""A hand-written loop is in this phase wherever its owner has named none."""
_KNOWN = {STARTING, LOADING, GENERATING, SCORING, LOG_PROBS, UPDATING, SYNCING, EVALUATING, SAVING, ENDING_AN_EPOCH}


def step_of(step: int | None, steps: int | None) -> str:
    return "" if step is None else f"step {step}" + (f" of {steps}" if steps else "")


def during(phase: str) -> str:
    """The user's own name for a phase need not be a verb."""
    return f"while {phase}" if phase in _KNOWN or phase == TRAINING else f"in the phase {phase!r}"


def moment(step: int | None, steps: int | None, phase: str) -> str:
    return ", ".join(filter(None, [step_of(step, steps), during(phase)]))


def duration(seconds: float) -> str:
    if seconds < 10:
        return f"{seconds:.2g} s" if seconds >= 0.01 else "under 0.01 s"
    minutes, rest = divmod(round(seconds), 60)
    parts = {"h": minutes // 60, "min": minutes % 60, "s": rest if minutes < 60 else 0}
    return " ".join(f"{number} {unit}" for unit, number in parts.items() if number)


def size(number_of_bytes: int) -> str:
    return f"{number_of_bytes / 2**30:.1f} GiB" if number_of_bytes >= 10 * 2**30 else f"{number_of_bytes >> 20:,} MiB"
