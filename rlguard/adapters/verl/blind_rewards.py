"""Finds a reward function that cannot work where verl calls it: without special tokens, or in a thread."""

import threading
from collections import Counter
from typing import Any

from rlguard.adapters.transformers import _reward_code
from rlguard.patch.guard import ATTEMPT, RUN, Call, HookBody, Target, guard, instance
from rlguard.rules.rewards import dead_reward

RULES = [dead_reward.RULE]
_LOOP = "verl.experimental.reward_loop"
_IN_THE_LOOP = [
    Target(f"{_LOOP}.reward_manager.{module}:{name}RewardManager.run_single", "0.7.1")
    for module, name in (("naive", "Naive"), ("dapo", "DAPO"))
]
_COMMON = 0.25
"""A model may write any token now and then."""


@guard(
    *_IN_THE_LOOP,
    "verl.workers.reward_manager.naive:NaiveRewardManager.__call__",
    "verl.workers.reward_manager.dapo:DAPORewardManager.__call__",
    rules=RULES,
    reads=["data"],
    run_of=instance,
)
def special_tokens(call: Call) -> HookBody:
    manager, memory = call.instance, call.memory(call.instance)
    if "tokens" not in memory:
        tokens = _reward_code.special_tokens(manager.compute_score, manager.tokenizer)
        memory.update(tokens=tokens, responses=0, holding=Counter())
    tensors = call["data"].batch
    if not memory["tokens"] or "responses" not in tensors or "rm_scores" in tensors:
        return
    memory["responses"] += len(tensors)
    for number, token in memory["tokens"].items():
        memory["holding"][token] += int((tensors["responses"] == number).any(dim=-1).sum())
    token, holding = memory["holding"].most_common(1)[0]
    if memory["responses"] >= dead_reward.RESPONSES and holding >= _COMMON * memory["responses"]:
        memory["tokens"] = {}
        yield dead_reward.stripped(token, holding, memory["responses"])


@guard(*_IN_THE_LOOP, rules=RULES, run_of=instance)
def scores(call: Call) -> HookBody:
    """The function may cope without its handler, so it has to score nothing as well."""
    memory = call.memory(call.instance)
    if memory.get("responses", 0) >= dead_reward.RESPONSES:
        return
    yield RUN
    extras = call.result.get("reward_extra_info") or {}
    key = "acc" if "acc" in extras else "score"
    value = extras.get(key, call.result.get("reward_score"))
    memory["scored"] = memory.get("scored") or not (isinstance(value, (int, float)) and value == 0)
    memory["responses"] = memory.get("responses", 0) + 1
    if memory["responses"] == dead_reward.RESPONSES and not memory["scored"] and memory.get("refused"):
        yield dead_reward.alarm_in_thread(key, dead_reward.RESPONSES)


@scores.also(
    Target("signal:signal", framework="verl"),
    fast_path=lambda *_: True,
)
def handler(call: Call) -> HookBody:
    yield ATTEMPT
    if isinstance(call.error, ValueError) and threading.current_thread() is not threading.main_thread():
        managers: Any = (
            each.f_locals.get("self") for each in call.callers() if each.f_globals.get("__name__", "").startswith(_LOOP)
        )
        if (manager := next(managers, None)) is not None:
            call.memory(manager)["refused"] = True
