"""Lists a built trainer's datasets, and traces their rows to the user's data."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from rlguard.adapters import _callers
from rlguard.adapters.datasets import _filters, _sources, _tables
from rlguard.adapters.datasets._filters import Filtered
from rlguard.adapters.transformers import _origin, _tools
from rlguard.events import EVAL_SET, Dataset, Reason
from rlguard.patch.call import Call

TRAIN = "training set"
WITH_IMAGES = "a batch with images"
UNPAIRED = "numbered after unpairing"
GIVEN_EMPTY = Reason("it was empty when given", "check how it is loaded")
_AS_HELD = "numbered as the trainer holds it"


def eval_label(key: str) -> str:
    return EVAL_SET if key == "eval" else f"{EVAL_SET} {key!r}"


@dataclass
class Split:
    label: str
    dataset: Any
    source_rows: Callable[[list[int]], list[int]] = lambda rows: rows
    numbering: str = ""
    """Said of the row numbers where they may not be the user's."""

    def event(self, trainer: Any, table: Any = None, **fields: Any) -> Dataset:
        """Describe the dataset, or the `table` that stood in its place before TRL cut or packed it."""
        table = self.dataset if table is None else table
        if self.numbering == _AS_HELD:  # the user's table then has other rows under these numbers
            fields["evidence"] = lambda: _sources.table(table, trainer.processing_class)
        return Dataset(
            label=self.label, numbering=self.numbering, length=len(table), is_needed=self.label == TRAIN, **fields
        )


def watching_filters(
    trainer: object, on_stream_drop: _filters.OnStreamDrop | None = None
) -> contextlib.AbstractContextManager[list[Filtered]]:
    return _filters.watching("trl", on_stream_drop, copied_in=_origin.copys_module(trainer))


def of(trainer: Any, filters: Sequence[Filtered]) -> list[Split]:
    """Return the trainer's datasets. TRL has run the `filters` meanwhile: one for each table in order, or none."""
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
    """Return 'collator' if that is the user's choice, and otherwise ''."""
    authors, home = _origin.collators_authors(trainer), type(trainer.data_collator).__module__
    is_trls = home.startswith("trl.") or home == _origin.copys_module(trainer)
    return "collator" if _tools.NONE in authors or not (is_trls or _tools.of(trainer).name) else ""


def own_transform(table: Any) -> str:
    transform = table.format["format_kwargs"].get("transform")
    stock = transform is None or _callers.defined_in(getattr(transform, "func", transform), "trl")
    return "" if stock and _callers.defined_in(table.__getitem__, "datasets") else "transform"


def own_loader(call: Call) -> str:
    """A loader of the user's may serve other data than the trainer was given."""
    return _origin.users_code(call.instance, *_origin.LOADER)


def _by_key(evals: Any) -> dict[str, Any]:
    return evals if isinstance(evals, dict) else {"eval": evals}
