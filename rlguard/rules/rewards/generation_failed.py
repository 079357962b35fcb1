from collections.abc import Sequence

from rlguard.rules.base import Fault, Rule

RULE = Rule("generation-failed", "raise", "generation", "Paged generation failed and the error was swallowed")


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
