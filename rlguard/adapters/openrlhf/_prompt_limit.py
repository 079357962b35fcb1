"""The limit to which the RL loop cuts a prompt, and the prompts of a set that are over it."""

from typing import Any

from rlguard.adapters.datasets import _long_rows
from rlguard.adapters.openrlhf._flags import flag, value
from rlguard.adapters.transformers import _vocabulary
from rlguard.rules.base import Fault
from rlguard.rules.tokens import cut_text


def survey(dataset: Any, args: Any) -> Fault | None:
    prompts, limit = dataset.prompts, of(args, dataset.tokenizer)
    if limit.tokens < 0 and prompts:
        cause = f"{limit.setting} is {limit.tokens}, so each loses its first {-limit.tokens} tokens"
        return cut_text.no_room(len(prompts), cause, limit.fix)
    if limit.tokens == 0:  # OpenRLHF's slice then happens to keep the whole prompt
        return None
    sizes = (_long_rows.most_tokens(prompt) if isinstance(prompt, str) else 0 for prompt in prompts)
    found = _long_rows.search(
        sizes, limit.tokens, lambda row: len(_vocabulary.encode(dataset.tokenizer, prompts[row])) > limit.tokens
    )
    return cut_text.in_dataset("prompt", found.rows, len(prompts), limit, complete=found.complete)


def of(args: Any, tokenizer: Any) -> cut_text.Limit:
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
