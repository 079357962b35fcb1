"""Gives a row of a DataProto as evidence, wherever verl hands one on."""

from typing import Any

from rlguard.adapters.datasets import _sources
from rlguard.adapters.verl import _trainer
from rlguard.patch.call import Call


def in_data(call: Call, row: int) -> dict[str, Any]:
    return _read(call, call["data"], row)


def in_batch(call: Call, row: int) -> dict[str, Any]:
    return _read(call, call["batch"], row)


def of_agent_loop(call: Call, row: int) -> dict[str, Any]:
    """Return one of the rows that a worker is about to stack."""
    output, tokenizer = call["inputs"][row], getattr(call.instance, "tokenizer", None)
    return _decoded(tokenizer, output.prompt_ids[0], output.response_ids[0], output.attention_mask[0])


def index_in(extra_info: object) -> int | None:
    number = extra_info.get("index") if isinstance(extra_info, dict) else None
    return number if type(number) is int else None


def _read(call: Call, data: Any, row: int) -> dict[str, Any]:
    trainer, tensors, infos = _trainer.of(call), data.batch, data.non_tensor_batch.get("extra_info")
    found = {
        "step": getattr(trainer, "global_steps", None),
        "source_row": None if infos is None else index_in(infos[row]),
    }
    if tensors is None or any(name not in tensors for name in ("prompts", "responses", "attention_mask")):
        return found
    owner = call.instance if call.target.class_name else trainer
    tokenizer = getattr(getattr(owner, "reward_manager", owner), "tokenizer", None)
    return found | _decoded(
        tokenizer, tensors["prompts"][row], tensors["responses"][row], tensors["attention_mask"][row]
    )


def _decoded(tokenizer: Any, prompt: Any, response: Any, attention: Any) -> dict[str, Any]:
    kept = attention.bool()
    return _sources.rollout(tokenizer, prompt[kept[: len(prompt)]], response[kept[len(prompt) :]])
