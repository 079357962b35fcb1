"""Gives the Trajectories of OpenRLHF's executors, in the engine's process, where the sampled ids are."""

import hashlib
from typing import Any

from rlguard.adapters import _episodes
from rlguard.adapters.openrlhf import _loop
from rlguard.adapters.openrlhf._flags import value
from rlguard.adapters.transformers import _vocabulary
from rlguard.events import Trajectories
from rlguard.patch.guard import RUN, Call, HookBody, Target, guard, instance

_PROMPTS = "prompts"
"""The trainer leaves a short hash of each prompt under this topic, as an engine is not told a prompt's row."""
_MOST_PROMPTS = 200_000
_HASH = 6
"""Bytes."""
_NAMES = {"maker": "the AgentExecutor", "loss_mask": "the mask that action_ranges gives"}


def _in_the_engine(method: str) -> tuple[Target, Target]:
    home = "openrlhf.trainer.ray.vllm_engine"
    return (
        Target(f"{home}:LLMRayActor.{method}", "0.9.10", "0.9.10", remote=True),
        Target(f"{home}:RolloutRayActor.{method}", "0.10.4", remote=True),
    )


@guard(
    *_in_the_engine("generate_responses"),
    emits=[Trajectories],
    reads=["prompt", "hf_tokenizer", "num_samples"],
    run_of=instance,
)
def group(call: Call) -> HookBody:
    if not _episodes.is_due(call.memory(call.instance), call["num_samples"]):
        return
    turns = call.notes["turns"] = []
    yield RUN
    outputs = [call.result[at] for at in _episodes.spread(len(call.result))]
    masks = list(map(_mask, outputs))
    if turns:
        event = Trajectories(
            ids=[tuple(each["observation_tokens"]) for each in outputs],
            loss_mask=masks,
            log_probs=[
                _episodes.aligned(each.get("rollout_log_probs"), each["observation_tokens"]) for each in outputs
            ],
            turns=turns,
            tokenizer=_vocabulary.tokenizer_in(call["hf_tokenizer"]),
            source_rows=lambda: [_row_of(call["prompt"], call.run.channel.read(_PROMPTS) or "")] * len(outputs),
            names=_NAMES,
        )
        call.emit(event)
    elif any(map(any, masks)):
        _episodes.cannot_compare(call, type(call.instance.executor), "OpenRLHF's llm_engine.generate")


@group.also(*_in_the_engine("generate"), reads=["prompt_token_ids"], inner=True)
def request(call: Call) -> HookBody:
    if not call.outer or "turns" not in call.outer.notes:
        return
    yield RUN
    for answer in call.result.outputs:
        chosen = [top.get(each) for each, top in zip(answer.token_ids, answer.logprobs or (), strict=False)]
        log_probs = [each.logprob for each in chosen] if all(chosen) else None
        _episodes.note(call, call["prompt_token_ids"], answer.token_ids, log_probs)


@group.also(_loop.MAKE_LOADER, reads=["replay_buffer", "shuffle"])
def prompt_loader(call: Call) -> None:
    if call["shuffle"] and _loop.is_prompt_set(call) and value(call.instance.args, "train.agent_func_path"):
        prompts = getattr(call["replay_buffer"], "prompts", ())
        call.run.channel.post(_PROMPTS, " ".join(map(_hash, prompts)) if len(prompts) <= _MOST_PROMPTS else "")


def _mask(output: Any) -> tuple[bool, ...]:
    mask = [False] * len(output["observation_tokens"])
    for start, end in output["action_ranges"]:
        mask[start:end] = [True] * len(mask[start:end])
    return tuple(mask)


def _hash(prompt: object) -> str:
    return hashlib.blake2b(ascii(prompt).encode(), digest_size=_HASH).hexdigest()


def _row_of(prompt: object, hashes: str) -> int | None:
    """A prompt that two rows share has none."""
    return hashes.index(own) // (len(own) + 1) if hashes.count(own := _hash(prompt)) == 1 else None
