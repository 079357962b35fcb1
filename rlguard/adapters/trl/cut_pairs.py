"""Finds the rows that TRL's preference trainers cut and keep, and the prompts that older GRPO and RLOO cut."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

from rlguard.adapters.datasets import _long_rows, _tables
from rlguard.adapters.transformers import _tools, _vocabulary
from rlguard.adapters.trl import _pairs, _prompt_limit, _splits
from rlguard.adapters.trl._splits import Split
from rlguard.adapters.trl._targets import constructors
from rlguard.core import signals
from rlguard.events import Cut, Dataset, Limit
from rlguard.patch.guard import RUN, Call, HookBody, guard, instance

_SURVEY: dict[str, Any] = {"emits": [Dataset], "reads": ["train_dataset"], "run_of": instance}
_END, _START = "TRL cuts off their end", "TRL cuts off their start"


@guard(*constructors("DPO", "KTO", "CPO", "ORPO"), **_SURVEY)
def cut_pairs(call: Call) -> HookBody:
    trainer = call.instance
    with _splits.watching_filters(trainer) as filters:
        yield RUN
    tokenizer = _vocabulary.tokenizer_in(trainer.processing_class)
    if tokenizer is None or getattr(trainer, "is_encoder_decoder", False):
        return
    splits = [split for split in _splits.of(trainer, filters) if _tables.is_table(split.dataset)]
    unfiltered = {split.label: each.before for split, each in zip(splits, filters, strict=False)}
    name = call.target.class_name
    if name == "KTOTrainer" and len(filters) == len(splits):  # it shuffles after its filter
        splits = [Split(split.label, each.after, each.source_rows) for split, each in zip(splits, filters, strict=True)]
    for split in splits:
        if name == "KTOTrainer" and "chosen" in (getattr(call["train_dataset"], "column_names", None) or ()):
            split.numbering = _splits.UNPAIRED
        if not _splits.own_transform(split.dataset):
            cuts = functools.partial(_cuts, call, tokenizer, split, unfiltered.get(split.label))
            call.emit(split.event(trainer, cuts=cuts, users_code=lambda: _splits.own_loader(call)))


@guard(*constructors("GRPO", "RLOO"), **_SURVEY)
def cut_prompts(call: Call) -> HookBody:
    yield RUN
    trainer = call.instance
    limit, tokenizer = _prompt_limit.of(trainer), _vocabulary.tokenizer_in(trainer.processing_class)
    for split in _splits.of(trainer, ()) if limit and tokenizer is trainer.processing_class else ():
        if limit and _splits.is_plain_table(split.dataset) and "prompt" in split.dataset.column_names:
            cuts = functools.partial(_long_prompts, tokenizer, split, limit)
            call.emit(split.event(trainer, cuts=cuts, users_code=lambda: _splits.own_loader(call)))


def _cuts(call: Call, tokenizer: Any, split: Split, unfiltered: Any) -> Iterator[Cut]:
    if call.target.class_name == "DPOTrainer" or "completion_ids" in split.dataset.column_names:
        yield from _cut_when_joined(call.instance, split, unfiltered)
        yield from _cut_apart(call.instance, tokenizer, split)
    else:
        yield from _cut_while_building(call.instance, tokenizer, split)


def _long_prompts(tokenizer: Any, split: Split, limit: int) -> Iterator[Cut]:
    from trl.data_utils import maybe_apply_chat_template

    def is_too_long(row: int) -> bool:
        with signals.suppress(Exception):  # that is `malformed-row`
            text = maybe_apply_chat_template(_tables.rows_of(split.dataset, [row], ["prompt"])[0], tokenizer)["prompt"]
            return len(_vocabulary.encode(tokenizer, text)) > limit
        return False

    found = _long_rows.search(map(_long_rows.most_tokens, _tables.cells(split.dataset, "prompt")), limit, is_too_long)
    yield _cut(split, "prompt", found, _limit(_prompt_limit.SETTING, limit, _START))


def _cut_when_joined(trainer: Any, split: Split, unfiltered: Any) -> Iterator[Cut]:
    table, cut = split.dataset, _pairs.dpo_truncation(trainer)
    columns = _pairs.columns_in(table.column_names)
    if not columns and not _splits.own_collator(trainer):  # KTO's
        cut = _pairs.Truncation(cut.setting, getattr(trainer.data_collator, "max_length", None))
        columns = [name for name in ("completion_ids", "prompt_ids") if name in table.column_names]
    if not cut.limit or not columns or not columns[-1].startswith("prompt"):
        return
    long = (_joined_lengths(table, columns) > cut.limit).nonzero()[0]
    # A pair that the cut leaves the same on both sides is `identical-pair`.
    seen = zip(long.tolist(), _tables.arrays(table.select(long), columns), strict=True)
    if rows := [number for number, row in seen if not cut.reason(row)]:
        # The length must also suit the rows that this limit has dropped, or made the same on both sides.
        given = unfiltered if set(columns) <= set(getattr(unfiltered, "column_names", ())) else table
        lengths, limit = (
            _joined_lengths(given, columns),
            _limit(cut.setting, cut.limit, _START if cut.keep_end else _END),
        )
        yield Cut("row", split.source_rows(rows), limit, lengths=lengths[lengths > cut.limit].tolist())


def _joined_lengths(table: Any, columns: list[str]) -> Any:
    import numpy as np

    *answers, prompts = (_tables.lengths(table, column) for column in columns)
    return prompts + np.maximum.reduce(answers)


def _cut_apart(trainer: Any, tokenizer: Any, split: Split) -> Iterator[Cut]:
    """Up to 0.28, DPO has a limit for prompts and one for answers. It appends EOS before it cuts."""
    table, args = split.dataset, trainer.args
    if not {"prompt", "prompt_input_ids", "chosen_input_ids"} <= set(table.column_names):
        return
    limit: int
    if limit := getattr(args, "max_prompt_length", 0):
        full = _tables.lengths(table, "prompt_input_ids") == limit
        sizes = (_long_rows.most_tokens(text) * full[row] for row, text in enumerate(_tables.cells(table, "prompt")))
        found = _long_rows.search(
            sizes, limit, _with_row(table, lambda row: len(_vocabulary.encode(tokenizer, row["prompt"])) > limit)
        )
        yield _cut(split, "prompt", found, _limit("max_prompt_length", limit, _START))
    if limit := getattr(args, "max_completion_length", 0):
        sides, cut = ("chosen_input_ids", "rejected_input_ids"), _pairs.dpo_truncation(trainer)
        rows = [
            number
            for number, row in enumerate(_tables.arrays(table, sides))
            if any(len(ids) == limit and ids[-1] != tokenizer.eos_token_id for ids in row.values())
            and not cut.reason(row)
        ]
        yield _cut(split, "answer", _long_rows.Search(rows, True), _limit("max_completion_length", limit, _END))


def _cut_while_building(trainer: Any, tokenizer: Any, split: Split) -> Iterator[Cut]:
    """CPO, ORPO and the older KTO keep the texts beside the ids that they have cut."""
    table, limit = split.dataset, getattr(trainer, "max_length", None)
    sides = [
        side for side in ("chosen", "rejected", "completion") if {side, f"{side}_labels"} <= set(table.column_names)
    ]
    if not limit or not sides or "prompt" not in table.column_names:
        return

    def is_cut(row: Any, side: str) -> bool:
        whole, kept = _vocabulary.encode(tokenizer, row["prompt"] + row[side]), row[f"{side}_input_ids"]
        added = (kept[:1] == [tokenizer.bos_token_id] != whole[:1]) + (whole[-1:] != [tokenizer.eos_token_id])
        return bool(max(len(kept), limit) < len(whole) + added)

    texts = zip(*(_tables.cells(table, column) for column in ("prompt", *sides)), strict=True)
    sizes = (_long_rows.most_tokens(prompt) + max(map(_long_rows.most_tokens, answers)) for prompt, *answers in texts)
    found = _long_rows.search(sizes, limit, _with_row(table, lambda row: any(is_cut(row, side) for side in sides)))
    effect = "TRL cuts their prompt or their answer"
    yield _cut(split, "row", found, _limit(_tools.length_setting(trainer), limit, effect))


def _with_row(table: Any, judge: Callable[[Any], bool]) -> Callable[[int], bool]:
    plain = table.with_format(None)
    return lambda number: judge(plain[number])


def _limit(setting: str, tokens: int, effect: str) -> Limit:
    return Limit(tokens, f"{setting}={tokens}", effect, f"raise {setting}")


def _cut(split: Split, noun: str, found: _long_rows.Search, limit: Limit) -> Cut:
    return Cut(noun, split.source_rows(found.rows), limit, found.complete)
