"""Works out what TRL's own SFT collator makes of a row, and how rows are packed."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from rlguard.adapters.torch._first_batches import IGNORED
from rlguard.adapters.transformers import _tools
from rlguard.adapters.trl import _splits
from rlguard.adapters.trl._splits import TRAIN, Split
from rlguard.events import Reason


@dataclasses.dataclass(frozen=True)
class Collation:
    """What TRL's own collator does to the labels. Its fields vary by release."""

    masks: tuple[str, ...]
    window: slice
    reason: Reason
    """It says why a row may have no loss."""
    unpredicted: int = 1
    """Nothing predicts a row's first token, unless the row before it runs on into it."""

    @classmethod
    def of(cls, trainer: Any) -> "Collation":
        collator, setting = trainer.data_collator, _tools.length_setting(trainer)
        masks: tuple[str, ...] = ()
        if hasattr(collator, "completion_only_loss"):
            masks = ("assistant_masks", "completion_mask") if collator.completion_only_loss else ("assistant_masks",)
        limit = getattr(collator, "max_length", None)
        keep_end = limit and getattr(collator, "truncation_mode", "") == "keep_end"
        cause = f"every label is masked, or cut off by {setting}={trainer.args.max_length}"
        reason = Reason(cause, f"raise {setting}, and remove rows with an empty text or answer")
        return cls(masks, slice(-limit, None) if limit and keep_end else slice(limit), reason)

    def columns_of(self, table: Any) -> list[str]:
        return [name for name in ("input_ids", "labels", *self.masks) if name in table.column_names]

    def has_no_loss(self, row: Mapping[str, Any]) -> bool:
        return ("labels" in row or "input_ids" in row) and not self.mask(row)[self.window][self.unpredicted :].any()

    def mask(self, row: Mapping[str, Any]) -> Any:
        """Return which of the row's tokens count in the loss, before any cut."""
        import numpy as np

        counts = np.asarray(row["labels" if "labels" in row else "input_ids"]) != IGNORED
        for mask in self.masks:
            if row.get(mask) is not None:
                counts &= np.asarray(row[mask])[: len(counts)] != 0
        return counts


def is_stock(trainer: Any) -> bool:
    """Another collator makes its own labels, which the dataset does not show."""
    collator = getattr(trainer, "data_collator", None)
    is_trls = type(collator).__name__ == "DataCollatorForLanguageModeling" and not hasattr(collator, "mlm")
    return is_trls and not _splits.own_collator(trainer)


def is_packed(args: Any, split: Split) -> bool:
    return bool(args.packing if split.label == TRAIN or args.eval_packing is None else args.eval_packing)


def cuts_into_chunks(args: Any) -> bool:
    return getattr(args, "packing_strategy", "wrapped") in ("wrapped", "bfd_split")
