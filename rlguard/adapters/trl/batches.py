"""Tells the transformers layer how to read TRL's collated batches, whose keys vary by trainer and release."""

from collections.abc import Mapping
from typing import Any

from rlguard.adapters import _callers
from rlguard.adapters.datasets import _tables
from rlguard.adapters.torch import _first_batches
from rlguard.adapters.torch._first_batches import IGNORED, is_ids, unpadded
from rlguard.adapters.transformers import _batches, _origin
from rlguard.adapters.transformers._batches import Rows
from rlguard.adapters.trl import _collation, _splits
from rlguard.adapters.trl._pairs import dpo_truncation
from rlguard.adapters.trl._targets import in_transformers
from rlguard.core.census import Census
from rlguard.patch.guard import Call, guard


@guard(in_transformers("trainer:Trainer.train"))
def training(call: Call) -> None:
    if _origin.is_trl(call.instance):
        _batches.readers.set(call.instance, Reader)


class Reader(_batches.Reader):
    def preferences(self, batch: Mapping[str, Any]) -> Rows | None:
        for prefix in ("", "completion_"):
            ids, attention = batch.get(f"{prefix}input_ids"), batch.get(f"{prefix}attention_mask")
            if is_ids(ids) and "completion_mask" in batch:
                masks = unpadded(batch["completion_mask"], attention)
                return unpadded(ids, attention), [[bool(each) for each in mask] for mask in masks]
        sides = [side for side in ("chosen", "rejected") if is_ids(batch.get(f"{side}_input_ids"))]
        rows = [row for side in sides for row in _column(batch, side, "input_ids")]
        if sides and f"{sides[0]}_labels" in batch:
            labels = (row for side in sides for row in _column(batch, side, "labels"))
            return rows, [[label != IGNORED for label in row] for row in labels]
        if not sides or not is_ids(batch.get("prompt_input_ids")):
            return super().preferences(batch)
        # Up to 0.28, DPO joins and cuts them on their way to the model.
        cut = dpo_truncation(self.trainer)
        window = slice(-cut.limit, None) if cut.limit and cut.keep_end else slice(cut.limit)
        whole = _first_batches.joined(_column(batch, "prompt", "input_ids") * len(sides), rows)
        return [row[window] for row in whole["ids"]], [mask[window] for mask in whole["loss_mask"]]

    def is_in_pieces(self, batch: Mapping[str, Any]) -> bool:
        args = self.trainer.args
        joined = (self._packs or getattr(args, "padding_free", False)) and "position_ids" not in batch
        return bool(joined or (self._packs and _collation.cuts_into_chunks(args)))

    def keeps_the_ids(self, batch: Mapping[str, Any]) -> bool:
        return "labels" in batch or not getattr(self.trainer.args, "padding_free", False)

    def what_is_known(self, census: Census) -> dict[str, bool]:
        """The guards on the constructor have seen all the rows, unless a subclass has left it out."""
        trainer = self.trainer
        dataset, supervised = trainer.train_dataset, "sft" in self.kinds
        stock = _collation.is_stock(trainer) if supervised else not _splits.own_collator(trainer)
        table = _splits.is_plain_table(dataset)
        # A piece of a longer text may rightly be all prompt.
        in_pieces = supervised and self._packs and _collation.cuts_into_chunks(trainer.args)
        prepared_by_trl = not _callers.first_override(trainer, ("_prepare_dataset",), "trl")
        rows = census.count(_origin.rows_in(dataset))
        has_seen_the_masks = stock and rows.counted and (table or _tables.is_stream(dataset) or not supervised)
        return {
            "masks_are_known": bool(in_pieces or has_seen_the_masks),
            "cuts_are_known": bool((stock and table and prepared_by_trl and rows.counted) or rows.cut),
        }

    def names(self) -> dict[str, str]:
        names = super().names() | ({"eos": "eos_token in the SFTConfig"} if "sft" in self.kinds else {})
        if "collator" not in names and getattr(self.trainer.args, "assistant_only_loss", False):
            names["mask_maker"] = "the chat template's {% generation %} block"
        if "bos" in names:
            names["bos"] = "give the trainer the messages instead of the rendered text, or take BOS off its start"
        return names

    @property
    def _packs(self) -> bool:
        return bool(getattr(self.trainer.args, "packing", False))


def _column(batch: Mapping[str, Any], side: str, name: str) -> list[list[int]]:
    return unpadded(batch[f"{side}_{name}"], batch.get(f"{side}_attention_mask"))
