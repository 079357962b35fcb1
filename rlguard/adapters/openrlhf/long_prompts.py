"""Describes the prompts that the RL loop cuts, and gives the Tokens of its first batches."""

import itertools
from collections.abc import Iterator
from typing import Any

from rlguard.adapters import _callers
from rlguard.adapters.openrlhf import _loop, _prompt_limit
from rlguard.adapters.openrlhf._flags import flag, value
from rlguard.adapters.torch import _first_batches
from rlguard.adapters.torch._first_batches import MOST_ROWS, FirstBatches
from rlguard.adapters.transformers import _vocabulary
from rlguard.events import Dataset, Tokens
from rlguard.patch.guard import Call, guard, instance


@guard(_loop.MAKE_LOADER, emits=[Dataset], reads=["replay_buffer"], run_of=lambda call: call["replay_buffer"])
def prompt_set(call: Call) -> None:
    if not _loop.is_prompt_set(call):
        return
    dataset, args = call["replay_buffer"], call.instance.args
    if _is_surveyed(dataset, args, dataset.tokenizer):
        call.emit(_prompt_limit.survey(dataset, args))


@guard(_loop.MAKE_BATCH, emits=[Tokens], reads=["rollout_samples"], run_of=instance)
def first_batches(call: Call) -> None:
    first = FirstBatches.kept_in(call.memory(call.instance))
    if first.done or not call["rollout_samples"]:
        return
    args, processor, samples = call.instance.strategy.args, call.instance.tokenizer, call["rollout_samples"]
    limit, tokenizer = _prompt_limit.of(args, processor).tokens, _vocabulary.tokenizer_in(processor)
    prompts, responses, masks = zip(*itertools.islice(_rollouts(samples), MOST_ROWS), strict=True)
    texts = [prompt for sample in samples for prompt in sample.prompts][:MOST_ROWS]

    def cut() -> list[bool]:
        """An agent may show the model something else, so only the prompt's own tail counts."""
        return [
            len(ids) == limit and isinstance(text, str) and _is_tail(ids, _vocabulary.encode(tokenizer, text))
            for ids, text in zip(prompts, texts, strict=True)
        ]

    call.emit(
        Tokens(
            **_first_batches.joined(prompts, responses, masks),
            **_vocabulary.fields(processor),
            teaches="rollouts",
            step=_loop.step(call),
            cut=cut,
            limit=limit,
            last=first.count(len(prompts)),
            cuts_are_known=lambda: _is_surveyed(_loop.prompt_set(call), args, processor),
            source_rows=lambda: _loop.source_rows(call, texts),
            names={"max_length": flag("data.max_len")},
        )
    )


def _is_surveyed(dataset: Any, args: Any, tokenizer: Any) -> bool:
    """Only a text prompt that goes straight to the engine can be measured beforehand."""
    own_items = _callers.first_override(dataset, ("__getitem__", "collate_fn"), "openrlhf")
    return not own_items and not value(args, "train.agent_func_path") and not hasattr(tokenizer, "image_processor")


def _is_tail(ids: list[int], whole: list[int]) -> bool:
    return len(whole) > len(ids) and whole[-len(ids) :] == ids


def _rollouts(samples: list[Any]) -> Iterator[tuple[list[int], list[int], list[bool]]]:
    """Return each prompt and response, and the response's mask. The action mask ends where the sequence does."""
    for sample in samples:
        for ids, mask in zip(sample.sequences, sample.action_mask, strict=True):
            counted = mask.nonzero().flatten().tolist() or [len(mask)]
            start = len(ids) - len(mask) + counted[0]
            own = mask[counted[0] : counted[-1] + 1].tolist()
            yield ids[:start].tolist(), ids[start : start + len(own)].tolist(), own
