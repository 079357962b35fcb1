"""A trainer's datasets once it is built, and how their rows are numbered in the user's data."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from rlguard.adapters import _callers
from rlguard.adapters.datasets import _filters, _sources, _tables
from rlguard.adapters.datasets._filters import Filtered
from rlguard.adapters.trl import _origin
from rlguard.patch.call import Call
from rlguard.rules.base import EVAL_SET, Fault

TRAIN = "training set"
_AS_HELD = ", numbered as the trainer holds it"


def eval_label(key: str) -> str:
    return EVAL_SET if key == "eval" else f"{EVAL_SET} {key!r}"


@dataclass
class Split:
    label: str
    dataset: Any
    source_rows: Callable[[list[int]], list[int]] = lambda rows: rows
    numbering: str = ""
    """Said of the row numbers where they may not be the user's."""

    @property
    def where(self) -> str:
        return self.label + self.numbering

    def shown(self, fault: Fault | None, trainer: Any, table: Any = None) -> Fault | None:
        """Where the numbers are not the user's, the evidence comes from the `table` that was looked at."""
        if fault and self.numbering == _AS_HELD:
            fault.source = _sources.table(self.dataset if table is None else table, trainer.processing_class)
        return fault


def watching_filters(
    trainer: object, on_stream_drop: _filters.OnStreamDrop | None = None
) -> contextlib.AbstractContextManager[list[Filtered]]:
    return _filters.watching("trl", on_stream_drop, copied_in=_origin.copys_module(trainer))


def of(trainer: Any, filters: Sequence[Filtered]) -> list[Split]:
    """`filters` are those that TRL ran meanwhile: one for each table, in this order, or none."""
    splits = labelled(getattr(trainer, "train_dataset", None), getattr(trainer, "eval_dataset", None))
    tables = [split for split in splits if _tables.is_table(split.dataset)]
    sizes = [None if each.after is None else len(each.after) for each in filters]
    if not _origin.is_stock(trainer, "_prepare_dataset") or (
        filters and sizes != [len(split.dataset) for split in tables]
    ):
        for split in tables:
            split.numbering = _AS_HELD
    else:
        for split, filtered in zip(tables, filters, strict=False):
            split.source_rows = filtered.source_rows
    return splits


def labelled(training: Any, evals: Any) -> list[Split]:
    return [Split(TRAIN, training), *(Split(eval_label(key), each) for key, each in _by_key(evals).items())]


def is_plain_table(dataset: Any) -> bool:
    return _tables.is_table(dataset) and not own_transform(dataset)


def own_collator(trainer: Any) -> str:
    """'collator' if that is not TRL's, and otherwise ''."""
    collator, copied_in = trainer.data_collator, _origin.copys_module(trainer)
    if copied_in and type(collator).__module__ == copied_in and type(collator).__name__.startswith("DataCollatorFor"):
        return ""
    stock = type(collator).__module__.startswith("trl.")
    return "" if stock and not _callers.first_override(collator, ("torch_call",), "trl") else "collator"


def own_transform(table: Any) -> str:
    transform = table.format["format_kwargs"].get("transform")
    stock = transform is None or _callers.defined_in(getattr(transform, "func", transform), "trl")
    return "" if stock and _callers.defined_in(table.__getitem__, "datasets") else "transform"


def own_loader(call: Call) -> str:
    """For `users_code`: a loader of the user's may serve other data than the trainer was given."""
    return _origin.users_code(call.instance, *_origin.LOADER)


def _by_key(evals: Any) -> dict[str, Any]:
    return evals if isinstance(evals, dict) else {"eval": evals}
