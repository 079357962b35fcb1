"""Preference pairs, compared by the ids that the trainer has already made."""

import dataclasses
import functools
import sys
from collections.abc import Mapping
from typing import Any

from rlguard.guards import _tables
from rlguard.guards.trl._trainers import TRAIN, Split, moved, splits, stable
from rlguard.rules import empty_dataset, identical_pair
from rlguard.rules.base import Fault
from rlguard.runtime.call import Call
from rlguard.runtime.guard import RUN, Steps, guard

# Chosen, rejected, and the prompt where it is kept apart. CPO's and ORPO's labels cover both model types.
_LAYOUTS = (
    ("chosen_labels", "rejected_labels"),
    ("chosen_ids", "rejected_ids", "prompt_ids"),
    ("chosen_input_ids", "rejected_input_ids", "prompt_input_ids"),
    ("input_ids_chosen", "input_ids_rejected"),
)
# With these losses an identical pair has no gradient. Any other may still learn from it.
_MARGIN_LOSSES = {"sigmoid", "sigmoid_norm", "hinge", "ipo", "exo_pair", "robust", "discopop", "apo_zero", "udpo"}


@dataclasses.dataclass(frozen=True)
class _Truncation:
    """What is cut after the dataset is built, from prompt and answer together."""

    limit: int | None = None
    keep_end: bool = False

    def is_identical(self, row: Mapping[str, Any]) -> bool:
        import numpy as np

        columns = _columns(row)
        if not columns:
            return False
        chosen, rejected = row[columns[0]], row[columns[1]]
        if self.limit and len(columns) == 3:
            room = max(self.limit - len(row[columns[2]]), 0)
            cut = slice(-self.limit, None) if self.keep_end else slice(room)
            chosen, rejected = chosen[cut], rejected[cut]
        return bool(np.array_equal(chosen, rejected))


@guard(
    stable("DPO", "__init__"),
    stable("Reward", "__init__"),
    *moved("cpo", "CPO", "__init__"),
    *moved("orpo", "ORPO", "__init__"),
    rules=[identical_pair.RULE, empty_dataset.RULE],
    reads=["train_dataset"],
)
def identical_pairs(call: Call) -> Steps:
    yield RUN
    if not call.wants(identical_pair.RULE):
        return
    trainer, kind = call.instance, call.binding.target.attribute.partition("Trainer")[0]
    truncation = _dpo_truncation(call) if kind == "DPO" else _Truncation()
    limit = None if kind == "Reward" else truncation.limit or getattr(trainer.args, "max_length", None)
    for split in splits(trainer):
        drop = split.label == TRAIN and _teaches_nothing(trainer, kind)
        if _tables.is_stream(split.dataset):
            find = functools.partial(_in_stream, truncation, split.label, limit, drop)
            split.replace(split.dataset.filter(_tables.StreamCheck(call.binding, find)))
        elif _tables.is_table(split.dataset):
            yield from _check_table(split, truncation, limit, drop)


def _check_table(split: Split, truncation: _Truncation, limit: int | None, drop: bool) -> Steps:
    table, size = split.dataset, len(split.dataset)
    if not (columns := _columns(table.column_names)):
        return
    rows = [number for number, row in enumerate(_tables.arrays(table, columns)) if truncation.is_identical(row)]
    remove = (lambda: split.replace(table.select(_tables.without(size, rows)))) if drop else None
    fault = identical_pair.check(
        split.source_rows(rows), size, limit=limit, setting="max_length", drop=remove, where=split.label
    )
    if (yield fault):
        yield empty_dataset.after_dropping(fault, fatal=True)


def _in_stream(
    truncation: _Truncation, label: str, limit: int | None, drop: bool, row: Mapping[str, Any]
) -> Fault | None:
    if not truncation.is_identical(row):
        return None
    return identical_pair.in_stream(limit=limit, setting="max_length", drop=drop, where=label)


def _columns(present: Any) -> list[str]:
    layout = next((layout for layout in _LAYOUTS if layout[0] in present and layout[1] in present), ())
    return [column for column in layout if column in present]


def _dpo_truncation(call: Call) -> _Truncation:
    trainer = call.instance
    default_collator = sys.modules[call.binding.target.module].DataCollatorForPreference
    if hasattr(default_collator, "max_length"):
        # From 1.0 the collator truncates, and a user's own may not.
        cutter = trainer.data_collator if isinstance(trainer.data_collator, default_collator) else None
    else:
        cutter = None if getattr(trainer, "is_encoder_decoder", False) else trainer.args
    return _Truncation(cutter.max_length, cutter.truncation_mode == "keep_end") if cutter else _Truncation()


def _teaches_nothing(trainer: Any, kind: str) -> bool:
    args = trainer.args
    if kind == "Reward":
        return not getattr(args, "center_rewards_coefficient", None)
    losses = args.loss_type if kind == "DPO" else ["sft"]
    losses = [losses] if isinstance(losses, str) else losses
    return set(losses) <= _MARGIN_LOSSES and not getattr(args, "rpo_alpha", None)
