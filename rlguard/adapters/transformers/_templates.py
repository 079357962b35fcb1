"""Tries a chat template on a chat of rlguard's own, and picks the rows to compare with their answers."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rlguard.adapters.transformers import _vocabulary
from rlguard.core import signals
from rlguard.events import Reason
from rlguard.rules.tokens import chats, sampled, template_mismatch

_QUESTION = [{"role": "user", "content": "Which way?"}]
_ANSWER = [{"role": "assistant", "content": "Left."}]
_FOLLOW_UP = [{"role": "user", "content": "How far?"}]
_SAMPLED = 16


def sample(size: int) -> list[int]:
    """Return the rows to try. They are spread evenly, as the data may be sorted or come from several sources."""
    return sorted({number * (size - 1) // (_SAMPLED - 1) for number in range(_SAMPLED)}) if size else []


def answers_in(cell: Any) -> list[str]:
    """Return a text, or what the assistant says in a list of messages."""
    if isinstance(cell, str):
        return [cell]
    return [chats.text_of(each) for each in messages_in(cell) if each.get("role") == "assistant"]


def messages_in(*cells: Any) -> list[Mapping[str, Any]]:
    return [each for cell in cells if isinstance(cell, list) for each in cell if isinstance(each, Mapping)]


def tools_in(cell: Any) -> list[Any]:
    """Trainers take them as a list, or as JSON text."""
    with signals.suppress(ValueError):
        tools = json.loads(cell) if isinstance(cell, str) else cell
        return list(tools) if isinstance(tools, list) else []
    return []


def taught_text(tokenizer: Any, ids: Sequence[int], mask: Iterable[object]) -> list[str]:
    """Return each stretch of the text that carries loss."""
    places = sampled.stretches(list(map(bool, mask)))
    return [_vocabulary.decode(tokenizer, ids[each.start : each.stop]) for each in places]


def users_header(tokenizer: Any) -> str:
    """Return what the template writes before a user's later turn and not after an answer, if that holds markup."""
    with signals.suppress(Exception):
        text = str(tokenizer.apply_chat_template([*_QUESTION, *_ANSWER, *_FOLLOW_UP], tokenize=False))
        between = text.partition(_ANSWER[0]["content"])[2].partition(_FOLLOW_UP[0]["content"])[0]
        closing = _renderings(tokenizer)[2].partition(_ANSWER[0]["content"])[2]
        header = between[_shared(between, closing) :].strip() if between.startswith(closing.strip()) else ""
        return header if re.search(r"<[^<>]+>|\[[A-Z_]+\]", header) else ""
    return ""


def has_answer(tokenizer: Any, text: str) -> bool:
    """Return whether the text holds a turn of the assistant's, as the chat template writes one."""
    return bool(mark := _answers_mark(tokenizer)) and mark in text


def is_torn(tokenizer: Any, text: str) -> bool:
    """Return whether the text has the chat template's opening token or its header of an answer, and lacks the other."""
    bare, mark = _renderings(tokenizer)[0], _answers_mark(tokenizer)
    added = (each.content for each in tokenizer.added_tokens_decoder.values())
    opening = next((each for each in added if bare.startswith(each)), "")
    return bool(mark and opening) and text.startswith((opening, tokenizer.bos_token or opening)) != (mark in text)


def why_answers_start_late(tokenizer: Any, otherwise: Reason, **options: Any) -> Reason:
    _, prompt, whole = _renderings(tokenizer, **options)
    if whole.startswith(prompt):
        return otherwise
    return template_mismatch.longer_prompt(prompt[_shared(prompt, whole) :])


def _answers_mark(tokenizer: Any) -> str:
    bare, prompt, whole = _renderings(tokenizer)
    header = prompt[len(bare) : _shared(prompt, whole)].strip() if prompt.startswith(bare) else ""
    # Mistral's kind has no header. There the question's closing mark shows that an answer follows.
    mark = header or bare.partition(_QUESTION[0]["content"])[2].strip()
    return mark if len(mark) > 3 and mark != tokenizer.eos_token else ""


def _shared(one: str, other: str) -> int:
    """Return the length of the two texts' common start."""
    return next((at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), min(len(one), len(other)))


def _renderings(tokenizer: Any, **options: Any) -> tuple[str, str, str]:
    """Return a question alone, with the generation prompt, and with its answer. Empty if there is no such template."""
    with signals.suppress(Exception):
        bare, prompt, whole = (
            str(tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=prompting, **options))
            for chat, prompting in ((_QUESTION, False), (_QUESTION, True), (_QUESTION + _ANSWER, False))
        )
        return bare, prompt, whole
    return "", "", ""
