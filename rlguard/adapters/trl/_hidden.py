"""What a reward function of GRPO or RLOO looks for, and cannot see."""

from collections.abc import Sequence
from typing import Any

from rlguard.adapters import _callers
from rlguard.adapters.transformers import _reward_code
from rlguard.events import Hidden

_THINK = "<think>"


def find(trainer: Any, names: Sequence[str], ids: Any, completions: Any, prompts: Any) -> dict[str, Hidden]:
    """Return what is hidden, by function. `ids`, `completions` and the padded `prompts` are this rank's."""
    written, given, found = {each for row in ids or () for each in row}, repr(completions), {}
    for name, function in zip(names, trainer.reward_funcs, strict=False):
        tokens = _reward_code.special_tokens(function, trainer.processing_class)
        if lost := [text for number, text in tokens.items() if number in written and text not in given]:
            found[name] = Hidden(lost[0], "decoding")
        elif _is_think_format(function) and _opens_thinking(trainer.processing_class, prompts):
            found[name] = Hidden(_THINK, "prompt")
    return found


def _is_think_format(function: Any) -> bool:
    """The user's own may put the tag back."""
    return getattr(function, "__name__", "") == "think_format_reward" and _callers.defined_in(function, "trl")


def _opens_thinking(tokenizer: Any, prompts: Any) -> bool:
    return prompts is not None and all(tokenizer.decode(row[-8:]).rstrip().endswith(_THINK) for row in prompts)
