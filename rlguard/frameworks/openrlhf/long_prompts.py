"""Prompts that the RL loop cuts, and the Tokens of its first batches."""

from typing import Any

from rlguard.events import Tokens
from rlguard.frameworks import _callers, _first_batches, _long_rows
from rlguard.frameworks.openrlhf import _loop
from rlguard.frameworks.openrlhf._flags import flag, value
from rlguard.rules import cut_text
from rlguard.runtime.call import Call
from rlguard.runtime.guard import Emit, Steps, guard, instance


@guard(_loop.MAKE_LOADER, rules=[cut_text.RULE], reads=["replay_buffer"], run_of=lambda call: call["replay_buffer"])
def prompt_set(call: Call) -> Steps:
    if not _loop.is_prompt_set(call):
        return
    dataset, args = call["replay_buffer"], call.instance.args
    if not _is_surveyed(dataset, args, dataset.tokenizer):
        return
    prompts, limit = dataset.prompts, _limit(args, dataset.tokenizer)
    if limit.tokens < 0 and prompts:
        cause = f"{limit.setting} is {limit.tokens}, so each loses its first {-limit.tokens} tokens"
        yield cut_text.no_room(len(prompts), cause, limit.fix)
    elif limit.tokens > 0:  # at 0, OpenRLHF's slice happens to keep the whole prompt
        sizes = (_long_rows.most_tokens(prompt) if isinstance(prompt, str) else 0 for prompt in prompts)
        found = _long_rows.search(
            sizes, limit.tokens, lambda row: len(_ids(dataset.tokenizer, prompts[row])) > limit.tokens
        )
        yield cut_text.in_dataset("prompt", found.rows, len(prompts), limit, complete=found.complete)


@guard(_loop.MAKE_BATCH, emits=[Tokens], reads=["rollout_samples"], run_of=instance)
def first_batches(call: Call) -> Steps:
    if not _first_batches.include(call):
        return
    args, tokenizer, samples = call.instance.strategy.args, call.instance.tokenizer, call["rollout_samples"]
    limit = _limit(args, tokenizer).tokens

    def texts() -> list[str]:
        return [prompt for sample in samples for prompt in sample.prompts]

    def cut() -> list[bool]:
        """An agent may show the model something else, so only the prompt's own tail counts."""
        pairs = zip(_prompt_ids(samples), texts(), strict=True)
        return [
            len(ids) == limit and isinstance(text, str) and _is_tail(ids, _ids(tokenizer, text)) for ids, text in pairs
        ]

    yield Emit(
        Tokens(
            step=_loop.step(call),
            ids=lambda: _prompt_ids(samples),
            cut=cut,
            limit=limit,
            surveyed=lambda: _is_surveyed(_loop.prompt_set(call), args, tokenizer),
            source_rows=lambda: _loop.source_rows(call, texts()),
            names={"max_length": flag("data.max_len")},
        )
    )


def _is_surveyed(dataset: Any, args: Any, tokenizer: Any) -> bool:
    """Only a text prompt that goes straight to the engine can be measured beforehand."""
    own_items = _callers.first_override(dataset, ("__getitem__", "collate_fn"), "openrlhf")
    return not own_items and not value(args, "train.agent_func_path") and not hasattr(tokenizer, "image_processor")


def _limit(args: Any, tokenizer: Any) -> cut_text.Limit:
    if (own := getattr(args, "prompt_max_len", None)) is not None:  # up to 0.8
        side = "start" if getattr(tokenizer, "truncation_side", "") == "left" else "end"
        return cut_text.Limit(own, "--prompt_max_len", f"OpenRLHF cuts off their {side}", "raise --prompt_max_len")
    total, answer = flag("data.max_len"), flag("rollout.max_new_tokens")
    length, reserved = value(args, "data.max_len"), value(args, "rollout.max_new_tokens")
    if reserved is None:
        effect = "OpenRLHF cuts off their start and leaves one token for the answer"
        return cut_text.Limit(length - 1, f"{total}={length} less 1", effect, f"raise {total}")
    setting = f"{total}={length} less {answer}={reserved}"
    return cut_text.Limit(
        length - reserved, setting, "OpenRLHF cuts off their start", f"raise {total}, or lower {answer}"
    )


def _ids(tokenizer: Any, text: str) -> list[int]:
    return list(getattr(tokenizer, "tokenizer", tokenizer)(text, add_special_tokens=False, verbose=False)["input_ids"])


def _is_tail(ids: list[int], whole: list[int]) -> bool:
    return len(whole) > len(ids) and whole[-len(ids) :] == ids


def _prompt_ids(samples: list[Any]) -> list[list[int]]:
    """The action mask ends where the sequence does."""
    return [
        (ids[: len(ids) - len(mask) + int(mask.long().argmax())] if mask.any() else ids).tolist()
        for sample in samples
        for ids, mask in zip(sample.sequences, sample.action_mask, strict=True)
    ]
