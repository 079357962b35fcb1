from collections.abc import Sequence

from rlguard.rules.base import Fault, Rule

RULE = Rule(
    "generation-failed",
    "raise",
    "generation",
    summary="Paged generation failed and the error was swallowed",
    problem="Transformers' continuous batching logs an error in its worker thread, then returns no results "
    "or cut-off ones.",
    harm="TRL crashes later on an empty batch, or trains on the cut-off text.",
    response="Stops with the worker's own error. Only calls from a TRL trainer are checked, because other callers "
    "may want partial results.",
    advice="Deal with the error that the message quotes, or switch paged generation off.",
    reports=("https://github.com/huggingface/trl/issues/4035",),
)


def check(prompts: int, finished: int, errors: Sequence[str], *, caller: str, setting: str) -> Fault | None:
    if finished >= prompts:
        return None
    return Fault(
        RULE,
        what=f"generation failed for {prompts - finished} of {prompts} prompts",
        where=f"called from {caller}",
        cause=" ".join(errors[0].split())[:400] if errors else "the worker thread ended and logged no error",
        fix=f"deal with that error, or set {setting}=False",
        details={"prompts": prompts, "finished": finished},
    )
