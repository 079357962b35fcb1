"""Gives the Trajectories and the Tools of a GRPO that has tools or a `rollout_func`."""

from collections.abc import Mapping
from typing import Any

from rlguard.adapters import _episodes
from rlguard.adapters.torch._first_batches import is_ids, unpadded
from rlguard.adapters.transformers import _scores, _vocabulary
from rlguard.adapters.trl._generation_batch import GENERATE
from rlguard.adapters.trl._targets import in_transformers, stable
from rlguard.events import Tools, Trajectories
from rlguard.patch.guard import NOT_OURS, RUN, Call, HookBody, Target, guard, instance

_OF_A_FUNCTION = {"maker": "the rollout_func", "loss_mask": "env_mask"}
_OF_TOOLS = {"maker": "the tool loop", "loss_mask": "tool_mask"}


@guard(in_transformers("trainer:Trainer.train"), run_of=instance)
def training(call: Call) -> HookBody:
    """Without either, no code comes between the engine and the batch."""
    yield RUN if any(getattr(call.instance, name, None) for name in ("rollout_func", "tools")) else NOT_OURS


@training.also(
    stable("GRPO", GENERATE, since="0.26"), emits=[Trajectories, Tools], reads=["inputs"], subclasses=True, inner=True
)
def generation_batch(call: Call) -> HookBody:
    assert call.outer
    trainer, inputs, memory = call.instance, call.arguments[1], call.memory(call.instance)
    is_first = not memory
    if not trainer.model.training or not _episodes.is_due(memory, len(inputs)):
        return
    turns = call.outer.notes["turns"] = []
    try:
        yield RUN
    finally:
        del call.outer.notes["turns"]
    batch = call.result
    if not isinstance(batch, Mapping) or not all(is_ids(batch.get(f"{part}_ids")) for part in ("prompt", "completion")):
        return
    rows, tokenizer = _episodes.spread(len(batch["prompt_ids"])), _vocabulary.tokenizer_in(trainer.processing_class)
    prompts = unpadded(batch["prompt_ids"][rows], batch["prompt_mask"][rows])
    if is_first and not getattr(trainer, "rollout_func", None):
        offered = [getattr(tool, "__name__", "") for tool in trainer.tools]
        call.emit(Tools(offered=offered, prompts=lambda: [_vocabulary.decode(tokenizer, ids) for ids in prompts]))
    if not turns:
        _episodes.cannot_compare(call, type(trainer), "model.generate or TRL's vllm_generation.generate")
        return

    def column(name: str) -> list[Any]:
        return unpadded(batch[name][rows], batch["completion_mask"][rows]) if name in batch else [None] * len(rows)

    responses, has_tools = column("completion_ids"), bool(getattr(trainer, "tools", None))
    own_prompts = [inputs[row].get("prompt") if len(inputs) == len(batch["prompt_ids"]) else None for row in rows]
    event = Trajectories(
        **_episodes.rows(prompts, responses, column("tool_mask" if "tool_mask" in batch else "completion_mask")),
        log_probs=column("sampling_per_token_logps"),
        turns=turns,
        tokenizer=tokenizer,
        step=trainer.state.global_step + 1,
        source_rows=lambda: _scores.source_rows(trainer.train_dataset, own_prompts, memory),
        names=_OF_TOOLS if has_tools else _OF_A_FUNCTION,
    )
    call.emit(event)


@training.also(stable("GRPO", "_generate_single_turn", since="1.0"), inner=True)
def turn_of_the_trainers(call: Call) -> HookBody:
    """Older releases give it messages, and there only the engine shows the request's tokens."""
    if _is_collecting(call) and all(isinstance(ids, list) and type(ids[0]) is int for ids in call.arguments[1]):
        yield RUN
        answers, log_probs = call.result[:2]
        for each in zip(call.arguments[1], answers, log_probs or [None] * len(answers), strict=True):
            _episodes.note(call, *each)


@training.also(Target("trl.generation.vllm_generation:VLLMGeneration.generate", "1.0"), inner=True)
def answer_of_vllm(call: Call) -> HookBody:
    if _is_collecting(call):
        yield RUN
        requests, answers, log_probs = call.result[:3]
        for request, ids, tops in zip(requests, answers, log_probs or [None] * len(answers), strict=True):
            _episodes.note(call, request, ids, tops and [top[0] for top in tops])


@training.also(in_transformers("generation.utils:GenerationMixin.generate"), reads=["inputs"], inner=True)
def answer_of_the_model(call: Call) -> HookBody:
    """It returns each request with its answer, and several answers to one request side by side."""
    requests = call.keyword("input_ids") if call["inputs"] is None else call["inputs"]
    if not _is_collecting(call) or not is_ids(requests):
        return
    yield RUN
    sequences = getattr(call.result, "sequences", call.result)
    asked = unpadded(requests, call.keyword("attention_mask"), most=None)
    for row, ids in enumerate(sequences[:, requests.shape[1] :].tolist()):
        _episodes.note(call, asked[row * len(asked) // len(sequences)], ids, None)


def _is_collecting(call: Call) -> bool:
    return bool(call.outer and "turns" in call.outer.notes)
