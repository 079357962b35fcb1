"""Reads the ids and the loss mask in a Trainer's collated batch, and tells what those rows teach."""

from collections.abc import Mapping, Sized
from typing import Any

from rlguard.adapters.torch import _first_batches
from rlguard.adapters.torch._first_batches import IGNORED, MOST_ROWS, is_ids, unpadded
from rlguard.adapters.transformers import _embeddings, _origin, _templates, _tools, _trainer, _vocabulary
from rlguard.core.census import Census
from rlguard.core.owned import Owned
from rlguard.events import Teaching

Rows = tuple[list[list[int]], list[list[bool]] | None]
RESIZE = {
    "resize": "call model.resize_token_embeddings(len(tokenizer)) before you build the trainer",
    "train_embedding": 'with a LoraConfig, add modules_to_save=["embed_tokens", "lm_head"]',
}
_PREFERENCES = {"dpo", "kto", "cpo", "orpo"}
_LOSS = tuple(name for name in _origin.LOSS if name != "get_batch_samples")

readers: Owned[type["Reader"]] = Owned()
"""An adapter leaves its own kind here for a trainer whose batches it knows better."""


class Reader:
    """It reads the batches of one trainer."""

    def __init__(self, trainer: Any) -> None:
        self.trainer, self.tool, self.kinds = trainer, _tools.of(trainer), _origin.kinds(type(trainer))
        self.processor = _trainer.processor_of(trainer)
        self.tokenizer = _vocabulary.tokenizer_in(self.processor)
        self.model = _embeddings.innermost(trainer.model)
        self.limit: int | None = self.tool.limit(trainer) if self.kinds or self.tool.name else None

    @property
    def predicts_the_next_token(self) -> bool:
        """Only then do the labels show what is taught. Those of a classifier or a masked model mean other things."""
        if getattr(getattr(self.model, "config", None), "is_encoder_decoder", False):
            return False
        return bool(self.kinds) or getattr(self.model, "generation_config", None) is not None

    def fields(self, batch: Mapping[str, Any], census: Census) -> dict[str, Any]:
        """Return the fields of the batch's Tokens, or none if it has no token ids."""
        (ids, masks), teaches = self._rows_and_their_use(batch)
        if not ids:
            return {}
        trainer = self.trainer
        fields = _vocabulary.fields(self.processor, getattr(self.model, "generation_config", None))
        if not (self.predicts_the_next_token or self.kinds):
            fields["bos_id"] = None  # such a model may be meant to get it twice
        as_it_is = self.keeps_the_ids(batch) and _origin.is_stock(trainer, *_LOSS)
        return {
            **fields,
            **_embeddings.fields(trainer.model, self.processor, batch, as_it_is=as_it_is),
            **self.what_is_known(census),
            "ids": ids,
            "loss_mask": masks,
            "teaches": teaches,
            "limit": self.limit,
            "cut": lambda: list(map(self._is_cut, ids, masks)) if self.limit and masks and teaches != "other" else None,
            "step": trainer.state.global_step + 1,
            "shuffled": self._is_shuffled,
            "names": lambda: self.names() | dict(self.tool.names),
            "users_code": _origin.users_code(trainer, *_LOSS),
        }

    def preferences(self, batch: Mapping[str, Any]) -> Rows | None:
        found = supervised(batch, self._pad_id) or supervised(batch, self._pad_id, "completion_")
        return found[0] if found else None

    def is_in_pieces(self, batch: Mapping[str, Any]) -> bool:
        """Return whether a row may begin or end in the middle of a text."""
        return False

    def keeps_the_ids(self, batch: Mapping[str, Any]) -> bool:
        """Return whether they are known to reach the embedding, with the padding. If not, a crash must show that."""
        return False

    def what_is_known(self, census: Census) -> dict[str, bool]:
        """Return the fields that say what a Dataset has already shown for all rows."""
        return {}

    def names(self) -> dict[str, str]:
        from transformers import DataCollatorForLanguageModeling

        names = RESIZE | ({} if self.tool.prepares_rows else {"bos": "tokenise it with add_special_tokens=False"})
        if self.limit:
            names["max_length"] = _tools.length_setting(self.trainer)
        if hasattr(self.trainer.model, "peft_config"):
            names["train_output"] = 'add modules_to_save=["lm_head"] to the LoraConfig'
        # Of the collators that are known, only this one masks a token for its id.
        masks_by_id = isinstance(self.trainer.data_collator, DataCollatorForLanguageModeling)
        if masks_by_id or _tools.NONE in _origin.collators_authors(self.trainer):
            names["collator"] = names["mask_maker"] = "the data_collator"
        return names

    @property
    def _pad_id(self) -> int | None:
        return getattr(self.tokenizer, "pad_token_id", None)

    def _rows_and_their_use(self, batch: Mapping[str, Any]) -> tuple[Rows, Teaching]:
        if self.predicts_the_next_token and not scores_pairs(self.trainer):
            if _PREFERENCES.intersection(self.kinds) and (rows := self.preferences(batch)):
                return rows, "preferences"
            if found := supervised(batch, self._pad_id):
                rows, is_aligned = found
                if not is_aligned or self.kinds[:1] not in ([], ["sft"]):
                    return rows, "other"
                return rows, "answers" if not self.is_in_pieces(batch) and self._has_answers(rows) else "text"
        return unlabelled(batch), "other"

    def _has_answers(self, rows: Rows) -> bool:
        ids, masks = rows
        if any(any(mask) and mask.index(True) > 1 for mask in masks or ()):
            return True
        return bool(ids) and self.tokenizer is not None and _templates.has_answer(self.tokenizer, self._text(ids[0]))

    def _is_cut(self, row: list[int], mask: list[bool]) -> bool:
        """A whole row may have that length by chance, so it must also lack its end, its start or its header."""
        if len(row) != self.limit or not any(mask):
            return False
        if mask[-1] and not (self.tokenizer and _vocabulary.special_tokens(self.tokenizer).keys() & row[-2:]):
            return True
        return bool(self.tool.prepares_rows and self.tokenizer and _templates.is_torn(self.tokenizer, self._text(row)))

    def _text(self, row: list[int]) -> str:
        return _vocabulary.decode(self.tokenizer, row)

    def _is_shuffled(self) -> bool:
        trainer, args = self.trainer, self.trainer.args
        return (
            isinstance(trainer.train_dataset, Sized)
            and _origin.is_stock(trainer, *_origin.LOADER)
            and not getattr(args, "group_by_length", False)
            and getattr(args, "train_sampling_strategy", "random") == "random"
        )


def reader_of(trainer: Any) -> Reader:
    return (readers.get(trainer) or Reader)(trainer)


def scores_pairs(trainer: Any) -> bool:
    """Return whether it trains a reward model. LLaMA-Factory's is a language model, and has labels that it ignores."""
    return "reward-trainer" in _origin.kinds(type(trainer)) or any(
        cls.__name__ == "PairwiseTrainer" and _tools.owning(cls.__module__).name for cls in type(trainer).__mro__
    )


def supervised(batch: Mapping[str, Any], pad_id: int | None, prefix: str = "") -> tuple[Rows, bool] | None:
    """Return the rows, and whether their labels are the ids themselves, not shifted or of another kind."""
    ids, labels, attention = (batch.get(prefix + name) for name in ("input_ids", "labels", "attention_mask"))
    if not (is_ids(ids) and is_ids(labels) and ids.shape == labels.shape):  # type: ignore[union-attr]
        return None
    rows, targets = unpadded(ids, attention), unpadded(labels, attention)
    if (positions := positions_in(batch, prefix)) is not None:
        places = unpadded(positions, attention)
        pairs = zip(_first_batches.unpacked(rows, places), _first_batches.unpacked(targets, places), strict=True)
        # Without an attention mask, the padding is a sequence of its own.
        real = [(row, own) for row, own in pairs if set(row) != {pad_id} or set(own) != {IGNORED}][:MOST_ROWS]
        rows, targets = [row for row, _ in real], [own for _, own in real]
    aligned = all(
        label in (IGNORED, each) for pair in zip(rows, targets, strict=True) for each, label in zip(*pair, strict=True)
    )
    masks = [[label != IGNORED and (at > 0 or not aligned) for at, label in enumerate(own)] for own in targets]
    return (rows, masks), aligned


def positions_in(batch: Mapping[str, Any], prefix: str = "") -> Any:
    """Return the position of each id in its own sequence, or None. A vision model's have a further dimension."""
    given = (batch.get(prefix + name) for name in ("text_position_ids", "position_ids"))
    return next((each for each in given if getattr(each, "shape", None) == batch[f"{prefix}input_ids"].shape), None)


def unlabelled(batch: Mapping[str, Any]) -> Rows:
    keys = [key for key in ("input_ids", "input_ids_chosen", "input_ids_rejected") if is_ids(batch.get(key))]
    masks = {key: batch.get(key.replace("input_ids", "attention_mask")) for key in keys}
    return [row for key in keys for row in unpadded(batch[key], masks[key])], None
