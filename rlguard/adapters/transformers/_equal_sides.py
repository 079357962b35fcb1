"""Tells why a pair's sides are equal, where a tool may have cut them before rlguard saw them."""

from collections.abc import Sequence
from typing import Any

from rlguard.adapters.transformers import _tools, _trainer, _vocabulary
from rlguard.events import Reason
from rlguard.rules.data import identical_pair

_SLACK = 4
"""Tokens. Axolotl cuts the ids and keeps their text, which may then take a few less."""


def reason(trainer: Any, ids: Sequence[int]) -> Reason:
    """`ids` are those of one side, with its prompt."""
    limit, setting = _tools.of(trainer).limit(trainer), _tools.length_setting(trainer)
    if limit and len(ids) < limit - _SLACK:
        return identical_pair.DUPLICATE
    tokenizer = _vocabulary.tokenizer_in(_trainer.processor_of(trainer))
    if limit and len(ids) >= limit and tokenizer is not None:
        end = map(int, ids[limit - 2 : limit])
        if _vocabulary.special_tokens(tokenizer).keys().isdisjoint(end):
            return identical_pair.cut(setting, limit)
    return identical_pair.cut_or_duplicate(setting)
