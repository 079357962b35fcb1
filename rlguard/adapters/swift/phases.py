"""Tells when ms-swift's GRPO scores. TRL's adapter sees it generate."""

from rlguard.adapters import _callers, _phases
from rlguard.patch.guard import Call, Target, guard
from rlguard.rules.phases import SCORING


@guard(Target("swift.rl_core.grpo_algorithm:compute_rewards_per_func", "4.6"))
def scoring(call: Call) -> None:
    owners = (frame.f_locals.get("self") for frame in call.callers())
    if (trainer := next((each for each in owners if _callers.derives_from(each, "transformers")), None)) is not None:
        _phases.visit(call, call.run_of(trainer).position, SCORING)
