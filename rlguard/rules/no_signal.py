from rlguard.rules.base import Fault, Rule

PATIENCE = 10

RULE = Rule(
    "no-signal",
    "warn",
    summary="Step after step has nothing to learn from",
    problem="Every group's rewards are tied, or every completion is cut off and masked.",
    harm="The run uses its GPUs and learns nothing. Online DPO trains on 'the first sample wins'.",
    response=f"Warns after {PATIENCE} such steps in a row; single ones are normal. Distillation runs, which need no "
    "reward, are left alone.",
    advice="Check the reward function on a few real completions, use easier or harder prompts, "
    "or allow longer completions.",
    reports=("https://github.com/huggingface/trl/issues/3452", "https://github.com/huggingface/trl/issues/6219"),
)

TIED = ("all responses to each prompt got the same reward", "check the reward function, and the prompts' difficulty")


def masked(length_setting: str, mask_setting: str) -> tuple[str, str]:
    return "every completion was masked out of the loss", f"raise {length_setting}, or switch off {mask_setting}"


class Streak:
    """Counts steps in a row without a signal. A step may be seen in several parts, and one with a signal clears it."""

    def __init__(self) -> None:
        self._length = 0
        self._step: object = None

    def observe(self, reason: tuple[str, str] | None, step: object = None) -> Fault | None:
        """`reason` is a cause and a fix, or None where there was a signal."""
        new_step = step is None or step != self._step
        self._step = step
        if reason is None:
            self._length = 0
            return None
        self._length += new_step
        if not new_step or self._length < PATIENCE:
            return None
        return Fault(RULE, what=f"{self._length} steps in a row had no learning signal", cause=reason[0], fix=reason[1])
