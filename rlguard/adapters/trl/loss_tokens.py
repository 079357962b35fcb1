"""SFT rows whose labels are all masked, whether or not TRL prepared the dataset."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from rlguard.adapters.datasets import _tables
from rlguard.adapters.trl import _collation, _origin, _splits
from rlguard.adapters.trl._collation import Collation, cuts_into_chunks, is_packed
from rlguard.adapters.trl._splits import TRAIN, Split
from rlguard.adapters.trl._targets import COLLATOR, stable
from rlguard.patch.call import Call
from rlguard.patch.guard import RUN, HookBody, guard, instance
from rlguard.patch.targets import Target
from rlguard.rules.base import Fault
from rlguard.rules.tokens import no_loss_tokens

_FIX = "raise max_length, and remove rows with an empty text or answer"


@guard(
    stable("SFT", "__init__"),
    rules=[no_loss_tokens.RULE],
    subclasses=True,
    run_of=instance,
    users_code=lambda call: _origin.users_code(call.instance, *_origin.LOSS, *_origin.LOADER),
)
def loss_tokens(call: Call) -> HookBody:
    trainer = call.instance
    before_packing = call.notes["before packing"] = []
    with _splits.watching_filters(trainer) as filters:
        yield RUN
    if not _collation.is_stock(trainer):
        return
    args, collator = trainer.args, trainer.data_collator
    collation = Collation.of(collator, args)
    splits = _splits.of(trainer, filters)
    streams = [split for split in splits if _tables.is_stream(split.dataset)]
    # A chunk of a longer text may rightly be all prompt.
    judged = streams and not (cuts_into_chunks(args) and any(is_packed(args, split) for split in streams))
    call.memory(collator)["collation"] = collation if judged else None
    for split in splits:
        if not _tables.is_table(split.dataset) or _splits.own_transform(split.dataset):
            continue
        if not (before_packing and is_packed(args, split)):
            yield _check_table(trainer, split, split.dataset, collation)
        elif cuts_into_chunks(args):
            whole = dataclasses.replace(collation, window=slice(None), unpredicted=0)
            yield _check_table(trainer, split, before_packing.pop(0), whole)
        else:
            cut = dataclasses.replace(collation, window=slice(args.max_length))
            yield _check_table(trainer, split, before_packing.pop(0), cut)


@loss_tokens.also(Target("trl.data_utils:pack_dataset", "0.19"), reads=["dataset"], inner=True)
def packing(call: Call) -> HookBody:
    """The rows are judged as they were before it, since only those can be found in the user's data."""
    if call.outer and _tables.is_table(call["dataset"]):
        call.outer.notes["before packing"].append(call["dataset"])
    yield None


@loss_tokens.also(COLLATOR, rules=[no_loss_tokens.RULE], reads=["features"], needs_memory="collation", run_of=instance)
def streamed_rows(call: Call) -> HookBody:
    collation = call.memory(call.instance)["collation"]
    for row in call["features"]:
        if isinstance(row, Mapping) and collation.has_no_loss(row):
            yield no_loss_tokens.in_batch(cause=collation.cause, fix=_FIX)


def _check_table(trainer: Any, split: Split, table: Any, collation: Collation) -> Fault | None:
    args = trainer.args
    ids = "labels" if "labels" in table.column_names else "input_ids"
    if ids not in table.column_names:
        return None
    columns = [ids, *(mask for mask in collation.masks if mask in table.column_names)]
    rows = [number for number, row in enumerate(_tables.arrays(table, columns)) if collation.has_no_loss(row)]
    prepared = not (args.dataset_kwargs or {}).get("skip_prepare_dataset")
    if rows and prepared and getattr(args, "shuffle_dataset", False) and not split.numbering:
        rows = _before_shuffling(rows, len(table), args.seed)
    fault = no_loss_tokens.check(
        split.source_rows(rows),
        len(table),
        cause=collation.cause,
        fix=_FIX,
        where=split.where,
        may_stop=split.label == TRAIN,
    )
    return split.shown(fault, trainer, table)


def _before_shuffling(rows: list[int], size: int, seed: int) -> list[int]:
    import datasets

    numbers = datasets.Dataset.from_dict({"row": range(size)}).shuffle(seed=seed)
    return sorted(_tables.cells(numbers.select(rows), "row"))
