"""SFT rows whose labels are all masked, whether or not TRL prepared the dataset."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

from rlguard.adapters.datasets import _tables
from rlguard.adapters.transformers import _origin
from rlguard.adapters.trl import _collation, _splits
from rlguard.adapters.trl._collation import Collation, cuts_into_chunks, is_packed
from rlguard.adapters.trl._splits import Split
from rlguard.adapters.trl._targets import COLLATOR, stable
from rlguard.events import Dataset, Reason
from rlguard.patch.call import Call
from rlguard.patch.guard import RUN, HookBody, guard, instance
from rlguard.patch.targets import Target


@guard(stable("SFT", "__init__"), emits=[Dataset], subclasses=True, run_of=instance)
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
            _announce(call, split, split.dataset, collation)
        elif cuts_into_chunks(args):
            whole = dataclasses.replace(collation, window=slice(None), unpredicted=0)
            _announce(call, split, before_packing.pop(0), whole)
        else:
            cut = dataclasses.replace(collation, window=slice(args.max_length))
            _announce(call, split, before_packing.pop(0), cut)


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


def _announce(call: Call, split: Split, table: Any, collation: Collation) -> None:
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
