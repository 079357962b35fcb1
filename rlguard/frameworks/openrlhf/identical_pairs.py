"""Pairs that RewardDataset would serve as the same tensor twice."""

import gc
import sys
from typing import Any

from rlguard.frameworks import _callers, _filters, _tables
from rlguard.frameworks.openrlhf import _pair_search
from rlguard.frameworks.openrlhf._flags import flag, value
from rlguard.rules import empty_dataset, identical_pair
from rlguard.rules.repairs import Edits, set_attribute
from rlguard.runtime import patching
from rlguard.runtime.call import Call
from rlguard.runtime.guard import RUN, Steps, guard, instance

_LOSS = ("fit", "concatenated_forward", "concatenated_inputs")


@guard(
    "openrlhf.datasets.reward_dataset:RewardDataset.__init__",
    rules=[identical_pair.RULE, empty_dataset.RULE],
    subclasses=True,
    run_of=instance,
)
def identical_pairs(call: Call) -> Steps:
    if not call.wants(identical_pair.RULE):
        return
    with _filters.watching("openrlhf") as filters:
        yield RUN
    dataset = call.instance
    if not hasattr(dataset, "chosens"):
        return
    size, found = len(dataset.chosens), _pair_search.identical_rows(dataset)
    if not found.was_cut:
        return
    rows = list(found.was_cut)

    def drop() -> Edits:
        keep = _tables.without(size, rows)
        # A subclass may hold further columns, which must stay in step.
        columns = {name: each for name, each in vars(dataset).items() if _is_column(each, size)}
        return [set_attribute(dataset, name, _select(each, keep)) for name, each in columns.items()]

    cut = identical_pair.cut(flag("data.max_len"), dataset.max_length)
    reasons = [cut if was_cut else identical_pair.DUPLICATE for was_cut in found.was_cut.values()]
    teaches = dataset.is_dpo and value(dataset.strategy.args, "model.nll_loss_coef")
    fault = identical_pair.check(
        dict(zip(_filters.source_rows(filters, rows, size), reasons, strict=True)),
        size,
        drop=None if teaches else drop,
        users_code=_users_code(dataset) if found.is_final else "__getitem__",
    )
    if (yield fault):
        yield empty_dataset.after_dropping(fault, fatal=False)


def _users_code(dataset: Any) -> str:
    """The trainer is built later, so any class of the user's that could be it counts."""
    module, name = ("dpo_trainer", "DPOTrainer") if dataset.is_dpo else ("rm_trainer", "RewardModelTrainer")
    trainer = getattr(sys.modules.get(f"openrlhf.trainer.{module}"), name, None)
    if trainer and patching.subclasses_of(trainer):
        gc.collect()  # or a class that is no longer in use would count until some later time
    for cls in (trainer, *patching.subclasses_of(trainer)) if trainer else ():
        if method := _callers.first_override(cls, (*_LOSS, "__init__"), "openrlhf"):
            return f"{cls.__name__}.{method}"
    return _callers.first_override(dataset, ("collate_fn",), "openrlhf")


def _is_column(attribute: Any, size: int) -> bool:
    listed = isinstance(attribute, (list, tuple)) or getattr(attribute, "ndim", 0) > 0
    return bool(listed or _tables.is_table(getattr(attribute, "source", attribute))) and len(attribute) == size


def _select(column: Any, keep: list[int]) -> Any:
    if isinstance(column, (list, tuple)):
        return type(column)(column[row] for row in keep)
    if hasattr(column, "source"):  # a lazy column stays lazy, and its text stays out of memory
        return column.source.select(keep)[column.column_name]
    return column.select(keep) if _tables.is_table(column) else column[keep]
