"""Gives the Tokens of TRL's trainers: collated batches, and the first rollouts of those that generate."""

from collections.abc import Mapping, Sized
from typing import Any

from rlguard.adapters import _callers
from rlguard.adapters.datasets import _tables
from rlguard.adapters.torch import _first_batches
from rlguard.adapters.torch._first_batches import FirstBatches, is_ids, unpadded
from rlguard.adapters.transformers import _embeddings, _origin, _templates, _vocabulary
from rlguard.adapters.trl import _batches, _collation, _prompt_limit, _splits
from rlguard.adapters.trl._generation_batch import GENERATE
from rlguard.adapters.trl._names import RESIZE
from rlguard.adapters.trl._targets import group_trainers, in_transformers, moved
from rlguard.core import settings
from rlguard.events import Teaching, Tokens
from rlguard.patch.guard import NOT_OURS, RUN, Call, HookBody, guard, instance

_PREFERENCES = {"dpo", "kto", "cpo", "orpo"}
_LOSS = tuple(name for name in _origin.LOSS if name != "get_batch_samples")
_ONLINE = {"grpo", "rloo", "online-dpo"}
_INNER: dict[str, Any] = {"emits": [Tokens], "inner": True, "subclasses": True}


@guard(in_transformers("trainer:Trainer.train"), run_of=instance)
def training(call: Call) -> HookBody:
    call.notes["first"] = FirstBatches.kept_in(call.memory(call.instance))
    if not _origin.is_trl(call.instance):
        yield NOT_OURS
    yield RUN


@training.also(in_transformers("trainer:Trainer.get_batch_samples"), **_INNER)
def batches(call: Call) -> HookBody:
    yield RUN
    assert call.outer
    trainer, first, drawn = call.instance, call.outer.notes["first"], call.result[0]
    if first.done:
        call.has_seen_enough()
    if first.done or trainer is not call.outer.instance or _ONLINE.intersection(_origin.kinds(type(trainer))):
        return
    if any(isinstance(batch, Mapping) and "shift_labels" in batch and "labels" not in batch for batch in drawn):
        reason = "its batches have only shifted labels, as under Ulysses, so no stop token or loss mask is checked"
        call.run.coverage.cannot_watch(type(trainer), reason, "batches")
    ends = trainer.state.global_step + 1 >= trainer.state.max_steps or bool(settings.REHEARSAL_FOLDER)
    for number, batch in enumerate(drawn, 1):
        if first.done:
            return
        fields = _read(trainer, batch) if isinstance(batch, Mapping) else {}
        last = first.count(len(fields.get("ids", ()))) or (ends and number == len(drawn))
        if fields:
            call.emit(Tokens(**fields, **_of_offline_run(call, batch), last=last))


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


def _read(trainer: Any, batch: Mapping[str, Any]) -> dict[str, Any]:
    kinds, tokenizer = _origin.kinds(type(trainer)), _vocabulary.tokenizer_in(trainer.processing_class)
    causal = not getattr(getattr(trainer.model, "config", None), "is_encoder_decoder", False)
    teaches: Teaching = "other"
    if causal and (found := _batches.supervised(batch, getattr(tokenizer, "pad_token_id", None))):
        (ids, masks), aligned = found
        if aligned and kinds[:1] == ["sft"] and ids and masks:
            args = trainer.args
            joined = (args.packing or getattr(args, "padding_free", False)) and "position_ids" not in batch
            in_pieces = joined or (args.packing and _collation.cuts_into_chunks(args))
            teaches = "answers" if not in_pieces and _has_answers(tokenizer, ids, masks) else "text"
    elif causal and _PREFERENCES.intersection(kinds) and (rows := _batches.preferences(batch, trainer)):
        (ids, masks), teaches = rows, "preferences"
    elif rows := _batches.unlabelled(batch):
        ids, masks = rows
    else:
        return {}
    limit = getattr(trainer.args, "max_length", None)

    def cut() -> list[bool] | None:
        if not limit or not masks or teaches == "other":
            return None
        ends = {*_vocabulary.special_tokens(tokenizer)} if tokenizer else set()
        return [
            len(row) == limit and mask[-1] and ends.isdisjoint(row[-2:]) for row, mask in zip(ids, masks, strict=True)
        ]

    return {"ids": ids, "loss_mask": masks, "teaches": teaches, "limit": limit, "cut": cut}


def _has_answers(tokenizer: Any, ids: list[list[int]], masks: list[list[bool]]) -> bool:
    has_prompt = any(any(mask) and mask.index(True) > 1 for mask in masks)
    return has_prompt or (
        tokenizer is not None and _templates.has_answer(tokenizer, _vocabulary.decode(tokenizer, ids[0]))
    )


def _of_offline_run(call: Call, batch: Mapping[str, Any]) -> dict[str, Any]:
    trainer = call.instance
    args, own_loss = trainer.args, _origin.users_code(trainer, *_LOSS)
    drops_padding = getattr(args, "padding_free", False) and "labels" not in batch
    return {
        **_of_run(trainer),
        **_embeddings.fields(
            trainer.model, trainer.processing_class, batch, as_it_is=not own_loss and not drops_padding
        ),
        **_what_is_known(call),
        "shuffled": lambda: (
            isinstance(trainer.train_dataset, Sized)
            and not _splits.own_loader(call)
            and not getattr(args, "group_by_length", False)
            and getattr(args, "train_sampling_strategy", "random") == "random"
        ),
        "names": lambda: _names(trainer),
        "users_code": own_loss,
    }


def _of_run(trainer: Any) -> dict[str, Any]:
    config = getattr(_embeddings.innermost(trainer.model), "generation_config", None)
    return _vocabulary.fields(trainer.processing_class, config) | {"step": trainer.state.global_step + 1}


def _what_is_known(call: Call) -> dict[str, bool]:
    """Say what the guards on the constructor have seen of all the rows. A subclass may have left it out."""
    trainer = call.instance
    dataset, args = trainer.train_dataset, trainer.args
    supervised = "sft" in _origin.kinds(type(trainer))
    stock = _collation.is_stock(trainer) if supervised else not _splits.own_collator(trainer)
    table = _splits.is_plain_table(dataset)
    # A piece of a longer text may rightly be all prompt.
    in_pieces = supervised and args.packing and _collation.cuts_into_chunks(args)
    prepared_by_trl = not _callers.first_override(trainer, ("_prepare_dataset",), "trl")
    census = call.run.census.count(_origin.rows_in(dataset))
    has_seen_the_masks = stock and census.counted and (table or _tables.is_stream(dataset) or not supervised)
    return {
        "masks_are_known": bool(in_pieces or has_seen_the_masks),
        "cuts_are_known": bool((stock and table and prepared_by_trl and census.counted) or census.cut),
    }


def _names(trainer: Any) -> dict[str, str]:
    names = RESIZE | {"max_length": "max_length", "eos": "eos_token in the SFTConfig"}
    if hasattr(trainer.model, "peft_config"):
        names["train_output"] = 'add modules_to_save=["lm_head"] to the LoraConfig'
    if _splits.own_collator(trainer):
        names["collator"] = names["mask_maker"] = "the data_collator"
    elif getattr(trainer.args, "assistant_only_loss", False):
        names["mask_maker"] = "the chat template's {% generation %} block"
    names["bos"] = "give the trainer the messages instead of the rendered text, or take BOS off the text's start"
    return names


def _rollouts(call: Call, prompts: Any, prompt_mask: Any, responses: Any, mask: Any) -> None:
    assert call.outer
    trainer, first = call.instance, call.outer.notes["first"]
    if first.done:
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
    event = Tokens(
        **_first_batches.joined(asked, unpadded(responses, kept), unpadded(tools, kept) if is_ids(tools) else None),
        **_of_run(trainer),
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
