"""Rows that TRL's preference trainers cut and keep, and prompts that its older online trainers cut."""

from collections.abc import Callable, Iterator
from typing import Any

from rlguard.adapters.datasets import _long_rows, _tables
from rlguard.adapters.transformers import _vocabulary
from rlguard.adapters.trl import _pairs, _prompt_limit, _splits
from rlguard.adapters.trl._splits import Split
from rlguard.adapters.trl._targets import constructors
from rlguard.core import signals
from rlguard.patch.call import Call
from rlguard.patch.guard import RUN, HookBody, guard, instance
from rlguard.rules.base import Fault
from rlguard.rules.tokens import cut_text

_SURVEY: dict[str, Any] = {"rules": [cut_text.RULE], "reads": ["train_dataset"], "run_of": instance}
_END, _START = "TRL cuts off their end", "TRL cuts off their start"


@guard(*constructors("DPO", "KTO", "CPO", "ORPO"), users_code=_splits.own_loader, **_SURVEY)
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
            split.numbering = ", numbered after unpairing"
        if _splits.own_transform(split.dataset):
            continue
        if name == "DPOTrainer" or "completion_ids" in split.dataset.column_names:
            faults = [
                _cut_when_joined(trainer, split, unfiltered.get(split.label)),
                *_cut_apart(trainer, tokenizer, split),
            ]
        else:
            faults = [_cut_while_building(trainer, tokenizer, split)]
        for fault in faults:
            yield split.shown(fault, trainer)


@guard(*constructors("GRPO", "RLOO"), users_code=_splits.own_loader, **_SURVEY)
def cut_prompts(call: Call) -> HookBody:
    from trl.data_utils import maybe_apply_chat_template

    yield RUN
    trainer = call.instance
    limit, tokenizer = _prompt_limit.of(trainer), _vocabulary.tokenizer_in(trainer.processing_class)
    for split in _splits.of(trainer, ()) if limit and tokenizer is trainer.processing_class else ():
        table = split.dataset
        if not limit or not _splits.is_plain_table(table) or "prompt" not in table.column_names:
            continue

        def tokens(row: int, table: Any = table) -> int:
            try:
                text = maybe_apply_chat_template(_tables.rows_of(table, [row], ["prompt"])[0], tokenizer)["prompt"]
                return len(_vocabulary.encode(tokenizer, text))
            except Exception as error:  # that is `malformed-row`
                signals.pass_on(error)
                return 0

        sizes = map(_long_rows.most_tokens, _tables.cells(table, "prompt"))
        found = _long_rows.search(sizes, limit, lambda row, tokens=tokens: tokens(row) > limit)  # type: ignore[misc]
        yield _fault(split, "prompt", found, _limit(_prompt_limit.SETTING, limit, _START))


def _cut_when_joined(trainer: Any, split: Split, unfiltered: Any) -> Fault | None:
    table, cut = split.dataset, _pairs.dpo_truncation(trainer)
    columns = _pairs.columns_in(table.column_names)
    if not columns and not _splits.own_collator(trainer):  # KTO's
        cut = _pairs.Truncation(getattr(trainer.data_collator, "max_length", None))
        columns = [name for name in ("completion_ids", "prompt_ids") if name in table.column_names]
    if not cut.limit or not columns or not columns[-1].startswith("prompt"):
        return None
    long = (_joined_lengths(table, columns) > cut.limit).nonzero()[0]
    # A pair that the cut leaves the same on both sides is `identical-pair`.
    seen = zip(long.tolist(), _tables.arrays(table.select(long), columns), strict=True)
    if not (rows := [number for number, row in seen if not cut.reason(row)]):
        return None
    # The length must also suit the rows that this limit has dropped, or made the same on both sides.
    given = unfiltered if set(columns) <= set(getattr(unfiltered, "column_names", ())) else table
    lengths = _joined_lengths(given, columns)
    fix = cut_text.length_to_fit("max_length", lengths[lengths > cut.limit].tolist(), len(given))
    limit = cut_text.Limit(cut.limit, f"max_length={cut.limit}", _START if cut.keep_end else _END, fix)
    return _fault(split, "row", _long_rows.Search(rows, complete=True), limit)


def _joined_lengths(table: Any, columns: list[str]) -> Any:
    import numpy as np

    *answers, prompts = (_tables.lengths(table, column) for column in columns)
    return prompts + np.maximum.reduce(answers)


def _cut_apart(trainer: Any, tokenizer: Any, split: Split) -> Iterator[Fault | None]:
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
        yield _fault(split, "prompt", found, _limit("max_prompt_length", limit, _START))
    if limit := getattr(args, "max_completion_length", 0):
        sides, cut = ("chosen_input_ids", "rejected_input_ids"), _pairs.dpo_truncation(trainer)
        rows = [
            number
            for number, row in enumerate(_tables.arrays(table, sides))
            if any(len(ids) == limit and ids[-1] != tokenizer.eos_token_id for ids in row.values())
            and not cut.reason(row)
        ]
        yield _fault(split, "answer", _long_rows.Search(rows, True), _limit("max_completion_length", limit, _END))


def _cut_while_building(trainer: Any, tokenizer: Any, split: Split) -> Fault | None:
    """CPO, ORPO and the older KTO keep the texts beside the ids that they have cut."""
    table, limit = split.dataset, getattr(trainer, "max_length", None)
    sides = [
        side for side in ("chosen", "rejected", "completion") if {side, f"{side}_labels"} <= set(table.column_names)
    ]
    if not limit or not sides or "prompt" not in table.column_names:
        return None

    def is_cut(row: Any, side: str) -> bool:
        whole, kept = _vocabulary.encode(tokenizer, row["prompt"] + row[side]), row[f"{side}_input_ids"]
        added = (kept[:1] == [tokenizer.bos_token_id] != whole[:1]) + (whole[-1:] != [tokenizer.eos_token_id])
        return bool(max(len(kept), limit) < len(whole) + added)

    texts = zip(*(_tables.cells(table, column) for column in ("prompt", *sides)), strict=True)
    sizes = (_long_rows.most_tokens(prompt) + max(map(_long_rows.most_tokens, answers)) for prompt, *answers in texts)
    found = _long_rows.search(sizes, limit, _with_row(table, lambda row: any(is_cut(row, side) for side in sides)))
    return _fault(split, "row", found, _limit("max_length", limit, "TRL cuts their prompt or their answer"))


def _with_row(table: Any, judge: Callable[[Any], bool]) -> Callable[[int], bool]:
    plain = table.with_format(None)
    return lambda number: judge(plain[number])


def _limit(setting: str, tokens: int, effect: str) -> cut_text.Limit:
    return cut_text.Limit(tokens, f"{setting}={tokens}", effect, f"raise {setting}")


def _fault(split: Split, noun: str, found: _long_rows.Search, limit: cut_text.Limit) -> Fault | None:
    fault = cut_text.in_dataset(noun, split.source_rows(found.rows), len(split.dataset), limit, complete=found.complete)
    if fault:
        fault.where = split.where
    return fault
