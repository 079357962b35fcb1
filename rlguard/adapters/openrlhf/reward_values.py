"""Finds rewards that fail or are no numbers. OpenRLHF's executor logs the error at INFO, and leaves None."""

import os
from collections.abc import Iterable
from typing import Any

from rlguard.adapters.openrlhf import _loop
from rlguard.core import failures
from rlguard.patch.guard import ATTEMPT, RUN, Call, HookBody, Target, guard, instance
from rlguard.rules.base import Fault
from rlguard.rules.rewards import failed_rollout, malformed_reward

RULES = [malformed_reward.RULE]
_ENGINE = "openrlhf.trainer.ray.vllm_engine"
_EXECUTOR = "openrlhf.utils.agent:SingleTurnAgentExecutor"
_FUNCTION = "the reward function or server"


@guard(
    Target(f"{_ENGINE}:RolloutRayActor.generate_responses", "0.10.4", remote=True),
    Target(f"{_ENGINE}:LLMRayActor.generate_responses", "0.9.10", through="0.9.10", remote=True),
    rules=[failed_rollout.RULE, malformed_reward.RULE],
    run_of=instance,
)
def group(call: Call) -> HookBody:
    """This hook lies outside any executor and OpenRLHF's `except`, so an error from here reaches the trainer."""
    call.notes.update(failures=[], failed=[], answers=[])
    yield RUN
    unscored = any(response.get("reward") is None for response in call.result)
    if failures := call.notes["failures"]:
        effect = "the trainer cannot go on without their reward" if unscored else "your executor chose their reward"
        fault = failed_rollout.found(failures, len(call.result), effect, fatal=unscored, where="one prompt's rewards")
        fault.samples = call.notes["failed"] or fault.samples
        yield fault
    if unscored:
        yield _first(malformed_reward.check_envelope(answer, "rewards", _FUNCTION) for answer in call.notes["answers"])


@group.also(
    Target(f"{_EXECUTOR}._fetch_rewards_via_func", "0.9.9"),
    Target(f"{_EXECUTOR}._fetch_rewards_via_http", "0.9.9"),
    inner=True,
)
def fetch(call: Call) -> HookBody:
    yield ATTEMPT
    if call.outer and call.error is not None:
        script = os.path.basename(call.instance.reward_endpoints[0])
        threads = {"_fetch_rewards_via_func": f"reward_func of {script}"}
        call.outer.notes["failures"].append(failures.describe(call.error, threads))
        if call.wants_evidence:
            pairs = zip(call["prompts_list"], call["queries_list"], strict=True)
            call.outer.notes["failed"] += [{"prompt": each, "text": query.removeprefix(each)} for each, query in pairs]
    elif call.outer:
        call.outer.notes["answers"].extend(call.result)


@guard(_loop.READ_RESPONSE, rules=RULES, reads=["response"], run_of=instance)
def unreadable(call: Call) -> HookBody:
    yield ATTEMPT
    if call.error is not None and (reward := call["response"].get("reward")) is not None:
        only = reward[0] if isinstance(reward, list) and len(reward) == 1 else reward
        yield malformed_reward.check_one(only, _loop.reward_source(call.instance.args))


@guard(
    _loop.MAKE_BATCH,
    rules=RULES,
    reads=["rollout_samples"],
    run_of=instance,
    users_code=_loop.own_maker,
    source=_loop.sample,
)
def one_for_each(call: Call) -> HookBody:
    maker, samples = call.instance, call["rollout_samples"]
    if not all(hasattr(sample, "rewards") for sample in samples):  # early releases score every batch later
        return
    scored_later = maker.reward_model_group is not None or getattr(maker, "remote_reward_model", None) is not None
    if not all(sample.rewards is None for sample in samples) or not scored_later:
        yield _check_samples(samples, _loop.reward_source(maker.strategy.args))


@guard(_loop.EVAL_METRICS, rules=RULES, reads=["samples_list"])
def in_evaluation(call: Call) -> HookBody:
    yield ATTEMPT
    if call.error is not None:
        yield _check_samples(call["samples_list"], "the reward function or the agent")


@guard(
    Target("openrlhf.trainer.ppo_utils.experience_maker:update_samples_with_rewards", "0.8.11", through="0.8.11"),
    rules=RULES,
    reads=["rewards_info", "samples_list"],
)
def whole_batches(call: Call) -> HookBody:
    """Up to 0.8, the function scores a micro-batch at a time."""
    yield ATTEMPT
    if call.error is None and all(part.rewards.numel() == len(part.sequences) for part in call["samples_list"]):
        return
    answers = call["rewards_info"]
    if fault := _first(malformed_reward.check_envelope(answer, "rewards", _FUNCTION) for answer in answers):
        yield fault
        return
    lists = [each.tolist() if hasattr(each, "tolist") else each for each in (answer["rewards"] for answer in answers)]
    rewards = [reward for each in lists for reward in (each if isinstance(each, (list, tuple)) else [each])]
    size = sum(len(sample.sequences) for sample in call["samples_list"])
    yield malformed_reward.check_count(rewards, size, _FUNCTION) or malformed_reward.check_each(rewards, _FUNCTION)


def _check_samples(samples: list[Any], source: str) -> Fault | None:
    """OpenRLHF has made a tensor of each reward, so a list is given back its type."""
    tensors = [sample.rewards for sample in samples]
    rewards = [each if each is None or each.numel() == 1 else each.flatten().tolist() for each in tensors]
    return malformed_reward.check_each(rewards, source)


def _first(faults: Iterable[Fault | None]) -> Fault | None:
    return next(filter(None, faults), None)
