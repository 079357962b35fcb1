"""Finds the limit to which the RL loop cuts a prompt, and the prompts of a set that are over it."""

from typing import Any

from rlguard.adapters.datasets import _long_rows
from rlguard.adapters.openrlhf._flags import flag, value
from rlguard.adapters.transformers import _vocabulary
from rlguard.events import Cut, Dataset, Limit


def survey(dataset: Any, args: Any) -> Dataset:
    prompts, limit = dataset.prompts, of(args, dataset.tokenizer)

    def cuts() -> list[Cut]:
        if limit.tokens <= 0:  # at 0, OpenRLHF's slice happens to keep the whole prompt
            return [Cut("prompt", range(len(prompts)), limit)] if limit.tokens else []
        sizes = (_long_rows.most_tokens(prompt) if isinstance(prompt, str) else 0 for prompt in prompts)
        found = _long_rows.search(
            sizes, limit.tokens, lambda row: len(_vocabulary.encode(dataset.tokenizer, prompts[row])) > limit.tokens
        )
        return [Cut("prompt", found.rows, limit, found.complete)]

    return Dataset(length=len(prompts), cuts=cuts)


def of(args: Any, tokenizer: Any) -> Limit:
    if (own := getattr(args, "prompt_max_len", None)) is not None:  # up to 0.8
        side = "start" if getattr(tokenizer, "truncation_side", "") == "left" else "end"
        return Limit(own, "--prompt_max_len", f"OpenRLHF cuts off their {side}", "raise --prompt_max_len")
    total, answer = flag("data.max_len"), flag("rollout.max_new_tokens")
    length, reserved = value(args, "data.max_len"), value(args, "rollout.max_new_tokens")
    if reserved is None:
        effect = "OpenRLHF cuts off their start and leaves one token for the answer"
        return Limit(length - 1, f"{total}={length} less 1", effect, f"raise {total}")
    setting = f"{total}={length} less {answer}={reserved}"
    return Limit(length - reserved, setting, "OpenRLHF cuts off their start", f"raise {total}, or lower {answer}")
