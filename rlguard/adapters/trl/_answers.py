"""Turns rows that hold both their messages and their tokens into Answers."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rlguard.adapters.transformers import _templates, _vocabulary
from rlguard.events import Answer, Reason
from rlguard.rules.tokens import template_mismatch

_MASKS = ("completion_mask", "assistant_masks")
_SIDES = ("chosen", "rejected", "completion")
_IDS = ("input_ids", "prompt_ids", *(f"{side}_ids" for side in _SIDES))
COLUMNS = ("prompt", "messages", "label", "tools", "chat_template_kwargs", *_SIDES, *_IDS, *_MASKS)
_IN_A_COMPLETION = Reason(template_mismatch.IN_THE_ANSWER.cause, "end it before them, or set assistant_only_loss=True")
_IN_A_PAIR = Reason(
    "chosen and rejected differ before their last turn, and all that follows the part that they share is taught",
    "give both the same turns before the last",
)
_MARKED_TOO_MUCH = Reason(
    "the chat template's {% generation %} block covers more than the assistant's turn",
    "move that mark in the chat template",
)


def compared(tokenizer: Any, args: Any, rows: Mapping[int, Mapping[str, Any]]) -> Iterator[Answer]:
    masks = _MASKS[1:] if getattr(args, "completion_only_loss", None) is False else _MASKS
    header = _templates.users_header(tokenizer)
    for number, row in rows.items():
        for side, ids, mask in _sides(row, masks):
            cell = row.get(side)
            if mask is None and isinstance(cell, str):
                continue
            # A template may mark only the last turn on purpose.
            *earlier, last = _templates.answers_in(cell) or [""]
            yield Answer(
                number,
                [last],
                _vocabulary.decode(tokenizer, ids),
                _templates.taught_text(tokenizer, ids, mask or [True] * len(ids)),
                functools.partial(_why_lost, tokenizer, row, cell),
                optional=earlier,
                chat=_templates.messages_in(row.get("prompt"), cell),
                tools=_templates.tools_in(row.get("tools")),
                teaches_all_roles=mask is None,
                why_others=functools.partial(_why_others, row, side, args),
                users_header=header,
            )


def _sides(row: Mapping[str, Any], masks: Sequence[str]) -> Iterator[tuple[str, list[int], list[bool] | None]]:
    """Give the column of each answer, with the ids of its whole row and their mask, if they have one."""
    if "prompt_ids" in row:
        for side in _SIDES:
            if (own := row.get(f"{side}_ids")) is not None:
                yield side, row["prompt_ids"] + own, [False] * len(row["prompt_ids"]) + [True] * len(own)
    elif side := next((name for name in ("completion", "messages") if row.get(name) and row.get("input_ids")), ""):
        own = [row[name] for name in masks if row.get(name)]
        yield side, row["input_ids"], list(map(all, zip(*own, strict=False))) or None


def _why_lost(tokenizer: Any, row: Mapping[str, Any], cell: Any) -> Reason:
    if isinstance(cell, str):
        return template_mismatch.MERGED
    marked = template_mismatch.MARKED if row.get("assistant_masks") else None
    if marked and "completion" not in row:
        return marked
    options = row.get("chat_template_kwargs") or {}
    return _templates.why_answers_start_late(tokenizer, marked or template_mismatch.REWRITTEN, **options)


def _why_others(row: Mapping[str, Any], side: str, args: Any) -> Reason:
    if row.get("assistant_masks"):
        return _MARKED_TOO_MUCH
    if all(message.get("role") == "assistant" for message in _templates.messages_in(row[side])):
        return template_mismatch.REWRITTEN
    if "chosen" in row:
        return _IN_A_PAIR
    # Older releases ignore that setting for a completion.
    has_no_setting = "label" in row or getattr(args, "assistant_only_loss", False)
    return template_mismatch.IN_THE_ANSWER if has_no_setting else _IN_A_COMPLETION
