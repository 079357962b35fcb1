"""Gives the Trajectories and the Images of what verl's agent loops return, in their worker."""

import itertools
from typing import Any

from rlguard.adapters import _episodes
from rlguard.adapters.transformers import _vision
from rlguard.adapters.verl import _queue, _rollouts, _trainer
from rlguard.events import Images, Trajectories
from rlguard.patch.guard import RUN, Call, HookBody, Target, guard, instance

_LOOPS = "verl.experimental.agent_loop.agent_loop"
_NAMES = {
    "maker": "the agent loop",
    "loss_mask": "response_mask",
    "source_row": "extra_info.index",
    "max_length": "data.max_response_length",
    "suppress": "add logit_bias={{}: -100} to the sampling_params in an agent loop of your own",
}


@guard(_queue.RUN_SAMPLE, reads=["trajectory"], run_of=instance)
def episode(call: Call) -> HookBody:
    is_training = not call["trajectory"]["validate"]
    call.notes.update(loops=0, turns=[] if is_training and _episodes.is_due(call.memory(call.instance), 1) else None)
    yield RUN
    if call.notes["turns"] is not None and "has ended" not in call.notes:
        reason = "its agent loop has no run() of an AgentLoopBase, so its tokens are not compared with what was sampled"
        call.run.coverage.cannot_watch(type(call.instance), reason, "generation", is_usual=True)


@episode.also(
    Target("verl.workers.rollout.llm_server:LLMServerClient.generate", "0.8"),
    Target(f"{_LOOPS}:AsyncLLMServerManager.generate", "0.7.1", "0.7.1"),
    reads=["prompt_ids"],
    inner=True,
)
def request(call: Call) -> HookBody:
    if call.outer and call.outer.notes["turns"] is not None:
        yield RUN
        _episodes.note(call, call["prompt_ids"], call.result.token_ids, call.result.log_probs)


@episode.also(Target(f"{_LOOPS}:AgentLoopBase.run", "0.7.1"), emits=[Trajectories, Images], subclasses=True, inner=True)
def agent_loop(call: Call) -> HookBody:
    """One loop may run others, and has the last word on what they return."""
    assert call.outer
    notes = call.outer.notes
    notes["loops"] += 1
    try:
        yield RUN
    finally:
        notes["loops"] -= 1
    if notes["loops"]:
        return
    notes["has ended"] = True
    worker, outputs = call.outer.instance, call.result if isinstance(call.result, list) else [call.result]
    row = _rollouts.index_in(call.outer.keyword("extra_info"))
    where = {"step": call.outer["trajectory"]["step"], "source_rows": [row] * len(outputs), "names": _NAMES}
    if placeholder := _vision.placeholder(getattr(worker, "processor", None)):
        _announce_images(call, worker, outputs, placeholder, where)
    if notes["turns"]:
        columns = (
            [getattr(each, name) for each in outputs] for name in ("prompt_ids", "response_ids", "response_mask")
        )
        log_probs = [_episodes.aligned(each.response_logprobs, each.response_ids) for each in outputs]
        fields = _episodes.rows(*columns) | {"log_probs": log_probs, "turns": notes["turns"]}
        call.emit(Trajectories(**fields, **where, tokenizer=worker.tokenizer))
    elif notes["turns"] is not None and any(any(each.response_mask) for each in outputs):
        _episodes.cannot_compare(call, type(call.instance), "verl's server_manager.generate")


def _announce_images(call: Call, worker: Any, outputs: list[Any], placeholder: tuple[int, str], where: Any) -> None:
    number, limit = placeholder[0], worker.rollout_config.response_length
    sampled = [list(itertools.compress(each.response_ids, each.response_mask)).count(number) for each in outputs]
    needed = [len((each.multi_modal_data or {}).get("images") or ()) for each in outputs]
    # An image may have several runs of placeholders, so only too few of them show. One that ends the row is torn.
    runs = [_whole_runs([*each.prompt_ids, *each.response_ids], number) for each in outputs]
    event = Images(
        **where,
        placeholder=placeholder,
        sampled=sampled,
        unit="image",
        needed=needed,
        placeholders=list(map(min, runs, needed)),
        limit=limit if any(len(each.response_ids) >= limit for each in outputs) else None,
        is_fatal=hasattr(worker.processor, "get_rope_index") and any(needed) and not _trainer.uses_queue(worker.config),
    )
    call.emit(event)


def _whole_runs(ids: list[int], number: int) -> int:
    return sum(this == number != following for this, following in itertools.pairwise(ids))
