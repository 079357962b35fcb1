"""Finds the SFT rows that TRL cuts and keeps, and those whose labels are all masked."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import Any

from rlguard.adapters.datasets import _tables
from rlguard.adapters.transformers import _embeddings, _origin, _templates, _tools, _vocabulary
from rlguard.adapters.trl import _collation, _splits
from rlguard.adapters.trl._collation import Collation, cuts_into_chunks, is_packed
from rlguard.adapters.trl._splits import TRAIN, Split
from rlguard.adapters.trl._targets import COLLATOR, MAP, constructors, stable
from rlguard.core import policy, settings
from rlguard.events import Cut, Dataset, Limit, Reason
from rlguard.patch.guard import RUN, Call, HookBody, Target, guard, instance


@guard(*constructors("SFT"), emits=[Dataset], reads=["train_dataset"], run_of=instance)
def cut_rows(call: Call) -> HookBody:
    wholes = call.notes["whole"] = []
    yield RUN
    trainer, args = call.instance, call.instance.args
    for split in _splits.of(trainer, ()):
        if not _tables.is_table(split.dataset):
            continue
        packed = _collation.is_packed(args, split)
        # In some releases the collator cuts.
        by_collator = not packed and _collation.is_stock(trainer) and getattr(trainer.data_collator, "max_length", None)
        table = split.dataset if by_collator else wholes.pop(0) if wholes else None
        in_pieces = packed and _collation.cuts_into_chunks(args)
        if table is not None and args.max_length and not in_pieces and "input_ids" in table.column_names:
            keep_end = not packed and getattr(args, "truncation_mode", "") == "keep_end"
            _announce_cuts(call, split, table, packed, keep_end)


@cut_rows.also(MAP, reads=["function"], inner=True)
def before_cutting(call: Call) -> None:
    if call.outer and _origin.is_helper(call.outer.instance, call["function"], "truncate", "_pack_"):
        call.outer.notes["whole"].append(call.instance)


def _announce_cuts(call: Call, split: Split, table: Any, packed: bool, keep_end: bool) -> None:
    trainer, limit = call.instance, call.instance.args.max_length
    window = slice(-limit, None) if keep_end else slice(limit)
    collation = dataclasses.replace(Collation.of(trainer), window=window)

    def keeps_a_stop() -> bool:
        if keep_end or split.label != TRAIN or not event.cuts or event.cuts[0].harmless:
            return True
        return bool(_tables.lengths(table, "input_ids").min() <= limit) or _teaches_a_stop(trainer, table, collation)

    event: Dataset = split.event(
        trainer,
        table,
        cuts=lambda: _cuts(trainer, table, collation, packed, keep_end),
        keeps_a_stop=keeps_a_stop,
        users_code=lambda: _splits.own_loader(call),
    )
    call.emit(event)


def _cuts(trainer: Any, table: Any, collation: Collation, packed: bool, keep_end: bool) -> Iterator[Cut]:
    lengths, tokens = _tables.lengths(table, "input_ids"), trainer.args.max_length
    if not len(long := (lengths > tokens).nonzero()[0]):
        return
    has_answers = _has_answers(trainer, table, int(long[0]), collation)
    if not (has_answers or policy.is_collecting() or settings.REHEARSAL_FOLDER):
        return
    seen = zip(long.tolist(), _tables.arrays(table.select(long), collation.columns_of(table)), strict=True)
    # What is cut off may be only the padding of a row that its owner has tokenised.
    harmed = {
        number: collation.has_no_loss(row) for number, row in seen if keep_end or collation.mask(row)[tokens:].any()
    }
    if rows := [number for number, has_no_loss in harmed.items() if not has_no_loss]:
        # Only before packing has TRL shuffled the table that it cuts.
        if packed and getattr(trainer.args, "shuffle_dataset", False):
            rows = sorted(_tables.positions(table)[rows].tolist())
        effect = "TRL cuts off their start" if keep_end else "TRL cuts off their end, where the stop token is"
        setting = _tools.length_setting(trainer)
        limit = Limit(tokens, f"{setting}={tokens}", effect, f"raise {setting}")
        yield Cut("row", rows, limit, lengths=lengths[list(harmed)].tolist(), harmless=not has_answers)


def _has_answers(trainer: Any, table: Any, number: int, collation: Collation) -> bool:
    if {"messages", "completion", "completion_mask", "assistant_masks"} & set(table.column_names):
        return True
    row = next(_tables.arrays(table.select([number]), collation.columns_of(table)))
    tokenizer, mask = _vocabulary.tokenizer_in(trainer.processing_class), collation.mask(row)
    if mask.argmax() > 1:
        return True
    return tokenizer is not None and _templates.has_answer(tokenizer, _vocabulary.decode(tokenizer, row["input_ids"]))


def _teaches_a_stop(trainer: Any, table: Any, collation: Collation) -> bool:
    """An earlier turn may have one. With a collator of the user's, it is not known."""
    import numpy as np

    config = getattr(_embeddings.innermost(trainer.model), "generation_config", None)
    stops = _vocabulary.stop_ids(_vocabulary.tokenizer_in(trainer.processing_class), config)
    rows, window = _tables.arrays(table, collation.columns_of(table)), collation.window
    return not _collation.is_stock(trainer) or any(
        (np.isin(row["input_ids"], stops) & collation.mask(row))[window][1:].any() for row in rows
    )


@guard(stable("SFT", "__init__"), emits=[Dataset], subclasses=True, run_of=instance)
def loss_tokens(call: Call) -> HookBody:
    trainer = call.instance
    before_packing = call.notes["before packing"] = []
    with _splits.watching_filters(trainer) as filters:
        yield RUN
    if not _collation.is_stock(trainer):
        return
    args, collator = trainer.args, trainer.data_collator
    collation = Collation.of(trainer)
    splits = _splits.of(trainer, filters)
    streams = [split for split in splits if _tables.is_stream(split.dataset)]
    # A chunk of a longer text may rightly be all prompt.
    judged = streams and not (cuts_into_chunks(args) and any(is_packed(args, split) for split in streams))
    call.memory(collator)["collation"] = collation if judged else None
    for split in splits:
        if not _tables.is_table(split.dataset) or _splits.own_transform(split.dataset):
            continue
        if not (before_packing and is_packed(args, split)):
            _announce_masks(call, split, split.dataset, collation)
        elif cuts_into_chunks(args):
            whole = dataclasses.replace(collation, window=slice(None), unpredicted=0)
            _announce_masks(call, split, before_packing.pop(0), whole)
        else:
            cut = dataclasses.replace(collation, window=slice(args.max_length))
            _announce_masks(call, split, before_packing.pop(0), cut)


@loss_tokens.also(Target("trl.data_utils:pack_dataset", "0.19"), reads=["dataset"], inner=True)
def packing(call: Call) -> None:
    """The rows are judged as they were before it, since only those can be found in the user's data."""
    if call.outer and _tables.is_table(call["dataset"]):
        call.outer.notes["before packing"].append(call["dataset"])


@loss_tokens.also(COLLATOR, emits=[Dataset], reads=["features"], needs_memory="collation", run_of=instance)
def streamed_rows(call: Call) -> None:
    collation, batch = call.memory(call.instance)["collation"], enumerate(call["features"])
    rows = [number for number, row in batch if isinstance(row, Mapping) and collation.has_no_loss(row)]
    call.emit(Dataset(without_loss={collation.reason: rows}))


def _announce_masks(call: Call, split: Split, table: Any, collation: Collation) -> None:
    trainer, args = call.instance, call.instance.args
    ids = "labels" if "labels" in table.column_names else "input_ids"

    def without_loss() -> dict[Reason, list[int]]:
        columns = [ids, *(mask for mask in collation.masks if mask in table.column_names)]
        rows = [number for number, row in enumerate(_tables.arrays(table, columns)) if collation.has_no_loss(row)]
        prepared = not (args.dataset_kwargs or {}).get("skip_prepare_dataset")
        if rows and prepared and getattr(args, "shuffle_dataset", False) and not split.numbering:
            rows = _before_shuffling(rows, len(table), args.seed)
        return {collation.reason: split.source_rows(rows)}

    if ids in table.column_names:
        users_code = functools.partial(_origin.users_code, trainer, *_origin.LOSS, *_origin.LOADER)
        call.emit(split.event(trainer, table, without_loss=without_loss, users_code=users_code))


def _before_shuffling(rows: list[int], size: int, seed: int) -> list[int]:
    import datasets

    numbers = datasets.Dataset.from_dict({"row": range(size)}).shuffle(seed=seed)
    return sorted(_tables.cells(numbers.select(rows), "row"))
