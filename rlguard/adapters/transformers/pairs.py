"""Compares the two sides of each pair in every batch, for a trainer whose dataset has not shown its pairs.

Such a batch has twice the rows: first each pair's chosen side, then each rejected one.
"""

from collections.abc import Mapping
from typing import Any

from rlguard.adapters.torch import _first_batches
from rlguard.adapters.torch._first_batches import is_ids
from rlguard.adapters.transformers import _batches, _equal_sides, _origin, _tools, _trainer
from rlguard.events import Pairs
from rlguard.patch.guard import NOT_OURS, RUN, Call, HookBody, guard, instance


@guard(_trainer.TRAIN, run_of=instance)
def training(call: Call) -> HookBody:
    trainer = call.instance
    compares = _batches.scores_pairs(trainer) or {"dpo", "cpo", "orpo"}.intersection(_origin.kinds(type(trainer)))
    # A collator of the user's may order the rows in another way.
    is_known = compares and _tools.NONE not in _origin.collators_authors(trainer)
    yield RUN if is_known and not call.run.census.has_seen_the_pairs else NOT_OURS


@training.also(_trainer.BATCHES, emits=[Pairs], inner=True, subclasses=True)
def batches(call: Call) -> HookBody:
    yield RUN
    trainer = call.instance
    for batch in call.result[0] if call.outer and trainer is call.outer.instance else ():
        if rows := _rows_in(batch):
            half = len(rows) // 2
            same = [row for row in range(half) if rows[row] == rows[half + row]]
            pairs = Pairs(
                step=trainer.state.global_step + 1,
                count=half,
                identical={row: _equal_sides.reason(trainer, rows[row]) for row in same},
                users_code=lambda: _origin.users_code(trainer, *_origin.LOSS),
            )
            call.run.emit(pairs, _trainer.place(trainer))


def _rows_in(batch: Any) -> list[list[int]]:
    """Return the rows without padding, or none if the sides may differ in more than their ids, as in an image."""
    if not isinstance(batch, Mapping) or not is_ids(ids := batch.get("input_ids")):
        return []
    if any("pixel" in str(key) or "features" in str(key) for key in batch):
        return []
    attention = batch.get("attention_mask")
    rows = _first_batches.unpadded(ids, attention, most=None)
    if (positions := _batches.positions_in(batch)) is not None:
        rows = _first_batches.unpacked(rows, _first_batches.unpadded(positions, attention, most=None))
    return [] if len(rows) % 2 else rows
