"""Checks what the reward functions of ms-swift's GRPO return, from its own variables."""

from collections.abc import Mapping
from typing import Any

from rlguard.adapters import _callers
from rlguard.adapters.transformers import _scores
from rlguard.patch.guard import ATTEMPT, Call, HookBody, Target, guard
from rlguard.rules.base import Fault
from rlguard.rules.rewards import malformed_reward


@guard(
    Target("swift.rl_core.grpo_algorithm:compute_rewards_per_func", "4.6"),
    rules=[malformed_reward.RULE],
    reads=["samples", "reward_funcs"],
    local_names=["output", "i", "idx"],
)
def scoring(call: Call) -> HookBody:
    try:
        yield ATTEMPT
    finally:
        frame = call.notes.pop("frame", None)
    if call.error is not None and call.crashed_in_own_code():
        yield _judge(call, call.crash_locals())
    elif call.error is None and frame is not None:  # a single value is spread over every row without an error
        yield _judge(call, frame.f_locals)


@scoring.also(Target("swift.dataset.preprocessor.core:RowPreprocessor.rows_to_batched", "4.6"), inner=True)
def before_the_functions(call: Call) -> None:
    """The caller's frame keeps the last function's output after it has returned."""
    if call.outer and (frame := _callers.nearest(call)) and frame.f_code is call.outer.function.__code__:
        call.outer.notes["frame"] = frame


def _judge(call: Call, local: Mapping[str, Any]) -> Fault | None:
    if "output" not in local:
        return None
    function = call["reward_funcs"][local.get("idx", local["i"])]
    name = getattr(function, "__name__", type(function).__name__)
    return _scores.check_shape(local["output"], len(call["samples"]), name)
