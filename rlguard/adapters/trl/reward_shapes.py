"""Checks what reward functions return, from TRL's own variables. The functions themselves are never touched."""

import functools
from collections.abc import Mapping
from typing import Any

from rlguard.adapters import _callers
from rlguard.adapters.transformers import _scores
from rlguard.adapters.trl._targets import ASYNC_REWARDS, ONLINE_DPO_REWARDS, SDPO_REWARDS, group_trainers
from rlguard.patch import wrappers
from rlguard.patch.guard import ATTEMPT, Call, HookBody, Target, frame_of, guard, instance
from rlguard.rules.base import Fault
from rlguard.rules.rewards import malformed_reward

_OUTPUT = "output_reward_func"
ASYNC_FUNCTIONS = frame_of(
    *group_trainers("_calculate_rewards", since="1.20"),
    local_names=["output", "index", "idx"],
    rules=[malformed_reward.RULE],
)


@functools.lru_cache(maxsize=16)
def _counts_them_itself(method: Any) -> bool:
    """Later releases raise for a wrong number of rewards, so that a call which returns is sound."""
    messages = wrappers.of(method)[-1].__code__.co_consts if _callers.defined_in(method, "trl") else ()
    return any("exactly one reward per completion" in each for each in messages if isinstance(each, str))


def _scored(call: Call, row: int) -> dict[str, Any]:
    return {
        "step": call.instance.state.global_step + 1,
        "prompt": call["prompts"][row],
        "text": call["completions"][row],
    }


@guard(
    *group_trainers("_calculate_rewards"),
    *ONLINE_DPO_REWARDS,
    SDPO_REWARDS,
    rules=[malformed_reward.RULE],
    reads=["prompts"],
    local_names=["i", _OUTPUT],
    fast_path=lambda args, _: _counts_them_itself(type(args[0])._calculate_rewards),
    run_of=instance,
    source=_scored,
)
def shape(call: Call) -> HookBody:
    notes, expected = call.notes, len(call["prompts"])
    notes["returned"] = {}
    try:
        yield ATTEMPT
    finally:
        frame = notes.pop("frame", None)
    if call.error is None:
        if frame is not None:
            _note_latest(notes, frame.f_locals)
        # If TRL took them, only a single value spread over every row is wrong.
        for column, rewards in notes["returned"].items():
            if len(rewards) != expected:
                yield _judge(call.instance, column, rewards, expected)
    elif call.crashed_in_own_code():
        local = call.crash_locals()
        if "output" in local:  # of an async function
            yield _judge(call.instance, local["index"], local["output"], expected)
        elif _OUTPUT in local:
            yield _judge(call.instance, local.get("idx", local["i"]), local[_OUTPUT], expected)


@shape.also(Target("trl.extras.profiling:profiling_context", "0.19"), inner=True)
def before_each_function(call: Call) -> None:
    """GRPO and RLOO come here before each function, while the last one's output is still at hand."""
    frame = _callers.nearest(call)
    if call.outer and frame and frame.f_code is call.outer.function.__code__:
        notes, local = call.outer.notes, frame.f_locals
        _note_latest(notes, local)
        notes.update(frame=frame, column=local["i"])


@guard(ASYNC_REWARDS, rules=[malformed_reward.RULE], reads=["group"], local_names=["all_rewards"], run_of=instance)
def async_shape(call: Call) -> HookBody:
    yield ATTEMPT
    if call.error is not None:
        loop, expected = call.instance, len(call["group"].completions)
        for column, rewards in enumerate(call.crash_locals().get("all_rewards", ())[: len(loop.reward_funcs)]):
            yield _judge(loop, column, rewards, expected)


def _note_latest(notes: dict[str, Any], local: Mapping[str, Any]) -> None:
    returned = notes["returned"]
    if _OUTPUT in local and not any(local[_OUTPUT] is known for known in returned.values()):
        returned[local.get("idx", notes["column"])] = local[_OUTPUT]


def _judge(scorer: Any, column: int, rewards: Any, expected: int) -> Fault | None:
    return _scores.check_shape(rewards, expected, _scores.name(scorer, column))
