"""Compares what TRL has marked as a row's answer with the answer itself, while its table still holds both."""

import itertools
from collections.abc import Iterator
from typing import Any

from rlguard.adapters.datasets import _tables
from rlguard.adapters.transformers import _origin, _templates, _vocabulary
from rlguard.adapters.trl import _splits
from rlguard.adapters.trl._targets import MAP, stable
from rlguard.events import Answer, Dataset, Reason
from rlguard.patch.guard import RUN, Call, HookBody, guard, instance
from rlguard.rules.tokens import template_mismatch

_MASKS = ("completion_mask", "assistant_masks")
_TEXTS = ("completion", "chosen", "messages")
_IDS = ("input_ids", "prompt_ids", "chosen_ids", "completion_ids")


@guard(
    *(stable(name, "_prepare_dataset") for name in ("DPO", "SFT")),
    stable("KTO", "_prepare_dataset", since="1.10"),
    emits=[Dataset],
    reads=["dataset", "processing_class", "args", "dataset_name"],
    run_of=instance,
)
def answers(call: Call) -> HookBody:
    yield RUN
    tokenizer = _vocabulary.tokenizer_in(call["processing_class"])
    if "sample" in call.notes and tokenizer is not None:
        size, rows = call.notes["sample"]
        label = _splits.TRAIN if call["dataset_name"] == "train" else _splits.eval_label(call["dataset_name"])
        event = Dataset(
            label=label,
            numbering=_splits.UNPAIRED if size > (_origin.rows_in(call["dataset"]) or size) else "",
            length=size,
            answers=lambda: _compared(tokenizer, call["args"], rows),
            users_code=lambda: _origin.users_code(call.instance, "_prepare_dataset"),
        )
        call.emit(event)


@answers.also(MAP, reads=["function"], inner=True)
def tokenising(call: Call) -> HookBody:
    if call.outer and _origin.is_helper(call.outer.instance, call["function"], "tokenize"):
        yield RUN
        table, numbers = call.result, _templates.sample(len(call.result))
        rows = _tables.rows_of(table, numbers, (*_TEXTS, *_IDS, *_MASKS, "chat_template_kwargs"))
        call.outer.notes["sample"] = len(table), dict(zip(numbers, rows, strict=True))


def _compared(tokenizer: Any, args: Any, rows: dict[int, dict[str, Any]]) -> Iterator[Answer]:
    masks = _MASKS[1:] if getattr(args, "completion_only_loss", None) is False else _MASKS
    for number, row in rows.items():
        cell = next((row[name] for name in _TEXTS if row.get(name)), None)
        own = [row[name] for name in masks if row.get(name)]
        if "prompt_ids" in row:
            taught = row.get("chosen_ids") or row.get("completion_ids") or []
            ids = row["prompt_ids"] + taught
        elif own:
            ids = row["input_ids"]
            taught = list(itertools.compress(ids, map(all, zip(*own, strict=False))))
        else:
            continue

        def reason(row: dict[str, Any] = row, cell: Any = cell) -> Reason:
            if isinstance(cell, str):
                return template_mismatch.MERGED
            marked = template_mismatch.MARKED if row.get("assistant_masks") else None
            if marked and "completion" not in row:
                return marked
            options = row.get("chat_template_kwargs") or {}
            return _templates.why_answers_start_late(tokenizer, marked or template_mismatch.REWRITTEN, **options)

        # A template may mark only the last turn on purpose.
        texts = (_vocabulary.decode(tokenizer, each) for each in (ids, taught))
        yield Answer(number, _templates.answers_in(cell)[-1:], next(texts), next(texts), reason)
