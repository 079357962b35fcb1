"""Gives the Tokens of the first rollouts of TRL's trainers that generate."""

from collections.abc import Mapping
from typing import Any

from rlguard.adapters.torch import _first_batches
from rlguard.adapters.torch._first_batches import FirstBatches, is_ids, unpadded
from rlguard.adapters.transformers import _embeddings, _origin, _vocabulary
from rlguard.adapters.trl import _prompt_limit, _splits
from rlguard.adapters.trl._generation_batch import GENERATE
from rlguard.adapters.trl._targets import group_trainers, in_transformers, moved
from rlguard.events import Tokens
from rlguard.patch.guard import NOT_OURS, RUN, Call, HookBody, guard, instance

_INNER: dict[str, Any] = {"emits": [Tokens], "inner": True, "subclasses": True}


@guard(in_transformers("trainer:Trainer.train"), run_of=instance)
def training(call: Call) -> HookBody:
    call.notes["first"] = FirstBatches.kept_in(call.memory(call.instance))
    if not _origin.is_trl(call.instance):
        yield NOT_OURS
    yield RUN


@training.also(*group_trainers(GENERATE), **_INNER)
def generation_batch(call: Call) -> HookBody:
    yield RUN
    if call.instance.model.training:
        batch = call.result if isinstance(call.result, Mapping) else {}
        _rollouts(call, *map(batch.get, ("prompt_ids", "prompt_mask", "completion_ids", "completion_mask")))


@training.also(
    *moved("online_dpo", "OnlineDPO", "_generate"),
    *moved("online_dpo", "OnlineDPO", "_generate_vllm"),
    **_INNER,
)
def online_dpo(call: Call) -> HookBody:
    yield RUN
    _rollouts(call, *call.result[:4])


def _rollouts(call: Call, prompts: Any, prompt_mask: Any, responses: Any, mask: Any) -> None:
    assert call.outer
    trainer, first = call.instance, call.outer.notes["first"]
    if first.done:
        call.has_seen_enough()
        return
    if not (is_ids(prompts) and is_ids(responses) and is_ids(mask) and len(prompts) == len(responses)):
        first.count(0)
        return
    # TRL may mask a response whole, for having reached the limit.
    kept = (mask != 0) | (mask == 0).all(dim=1, keepdim=True)
    tools = call.result.get("tool_mask") if isinstance(call.result, Mapping) else None
    asked, limit = unpadded(prompts, prompt_mask), _prompt_limit.of(trainer)
    names = {"max_length": "max_prompt_length", "bos": "give the trainer the messages instead of the rendered text"}
    if getattr(trainer, "mask_truncated_completions", False):
        names["mask_truncated"] = "mask_truncated_completions"
    config = getattr(_embeddings.innermost(trainer.model), "generation_config", None)
    event = Tokens(
        **_first_batches.joined(asked, unpadded(responses, kept), unpadded(tools, kept) if is_ids(tools) else None),
        **_vocabulary.fields(trainer.processing_class, config),
        step=trainer.state.global_step + 1,
        teaches="rollouts",
        last=first.count(len(asked)),
        limit=limit,
        cut=[len(prompt) == limit for prompt in asked],
        cuts_are_known=lambda: _splits.is_plain_table(trainer.train_dataset),
        ignored_stop_ids=lambda: _ignored_stops(trainer),
        names=names,
    )
    call.emit(event)


def _ignored_stops(trainer: Any) -> list[int]:
    """vLLM reads the model's own list. Stops that the user has set, or a loop of theirs, are their choice."""
    own_loop = any(getattr(trainer, name, None) for name in ("rollout_func", "tools", "use_vllm"))
    used = _vocabulary.ends_of(getattr(trainer, "generation_config", None))
    if own_loop or not used or "eos_token_id" in (getattr(trainer.args, "generation_kwargs", None) or {}):
        return []
    declared = _vocabulary.ends_of(getattr(_embeddings.innermost(trainer.model), "generation_config", None))
    return [each for each in declared if each not in used]
