"""SFT rows whose labels are all masked, whether or not TRL prepared the dataset."""

import dataclasses
import functools
import sys
from collections.abc import Mapping
from typing import Any

from rlguard.guards import _tables
from rlguard.guards.trl._trainers import TRAIN, splits, stable
from rlguard.rules import no_loss_tokens
from rlguard.rules.base import Fault
from rlguard.runtime.call import Call
from rlguard.runtime.guard import RUN, Steps, guard

_IGNORED = -100
_FIX = "raise max_length, and remove rows with an empty text or answer"


@dataclasses.dataclass(frozen=True)
class _Collation:
    """What TRL's own collator does to the labels. Its fields vary by release."""

    masks: tuple[str, ...]
    window: slice

    @classmethod
    def of(cls, collator: Any) -> "_Collation":
        masks: tuple[str, ...] = ()
        if hasattr(collator, "completion_only_loss"):
            masks = ("assistant_masks", "completion_mask") if collator.completion_only_loss else ("assistant_masks",)
        limit = getattr(collator, "max_length", None)
        keep_end = limit and getattr(collator, "truncation_mode", "") == "keep_end"
        return cls(masks, slice(-limit, None) if limit and keep_end else slice(limit))

    def has_no_loss(self, row: Mapping[str, Any]) -> bool:
        import numpy as np

        labels = row.get("labels", row.get("input_ids"))
        if labels is None:
            return False
        counts = np.asarray(labels) != _IGNORED
        for mask in self.masks:
            if row.get(mask) is not None:
                counts &= np.asarray(row[mask])[: len(counts)] != 0
        return not counts[self.window][1:].any()  # nothing predicts the first token


@guard(stable("SFT", "__init__"), rules=[no_loss_tokens.RULE], reads=["train_dataset"])
def loss_tokens(call: Call) -> Steps:
    yield RUN
    trainer, args = call.instance, call.instance.args
    own_collator = sys.modules[call.binding.target.module].DataCollatorForLanguageModeling
    # Another collator makes its own labels, which the dataset does not show.
    if type(trainer.data_collator) is not own_collator or not call.wants(no_loss_tokens.RULE):
        return
    collation = _Collation.of(trainer.data_collator)
    cause = f"every label is masked, or cut off by max_length={args.max_length}"
    for split in splits(trainer):
        packed = args.packing if split.label == TRAIN or args.eval_packing is None else args.eval_packing
        chunked = packed and getattr(args, "packing_strategy", "wrapped") in ("wrapped", "bfd_split")
        if _tables.is_stream(split.dataset) and not chunked:
            find = functools.partial(_in_stream, collation, cause, split.label)
            split.replace(split.dataset.filter(_tables.StreamCheck(call.binding, find)))
        if not _tables.is_table(split.dataset) or _has_users_transform(split.dataset):
            continue
        table = split.dataset
        ids = "labels" if "labels" in table.column_names else "input_ids"
        if ids not in table.column_names:
            continue
        columns = [ids, *(mask for mask in collation.masks if mask in table.column_names)]
        rows = [number for number, row in enumerate(_tables.arrays(table, columns)) if collation.has_no_loss(row)]
        if chunked and len(rows) < len(table):
            continue
        reordered = packed or getattr(args, "shuffle_dataset", False)
        yield no_loss_tokens.check(
            rows if reordered else split.source_rows(rows),
            len(table),
            cause=cause,
            fix=_FIX,
            where=f"{split.label}, numbered after packing or shuffling" if reordered else split.label,
            may_stop=split.label == TRAIN,
        )


def _has_users_transform(table: Any) -> bool:
    transform = table.format["format_kwargs"].get("transform")
    return transform is not None and not getattr(transform, "__module__", "").startswith("trl.")


def _in_stream(collation: _Collation, cause: str, label: str, row: Mapping[str, Any]) -> Fault | None:
    return no_loss_tokens.in_stream(cause=cause, fix=_FIX, where=label) if collation.has_no_loss(row) else None
