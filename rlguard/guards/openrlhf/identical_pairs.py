"""Pairs that RewardDataset would serve as the same tensor twice."""

from typing import Any

from rlguard.guards import _tables
from rlguard.guards.openrlhf import _losses, _pair_search
from rlguard.guards.openrlhf._flags import flag, value
from rlguard.rules import empty_dataset, identical_pair
from rlguard.runtime.call import Call
from rlguard.runtime.guard import RUN, Steps, guard


@guard(
    "openrlhf.datasets.reward_dataset:RewardDataset.__init__",
    rules=[identical_pair.RULE, empty_dataset.RULE],
    subclasses=True,
)
def identical_pairs(call: Call) -> Steps:
    yield RUN
    dataset = call.instance
    if not call.wants(identical_pair.RULE) or not hasattr(dataset, "chosens"):
        return
    size, losses = len(dataset.chosens), _losses.of(dataset)
    rows = _pair_search.identical_rows(dataset)

    def drop() -> None:
        keep = _tables.without(size, rows)
        # A subclass may hold further columns, which must stay in step.
        vars(dataset).update(
            {name: _select(each, keep) for name, each in vars(dataset).items() if _is_column(each, size)}
        )
        losses.identical = len(rows)

    teaches = dataset.is_dpo and value(dataset.strategy.args, "model.nll_loss_coef")
    fault = identical_pair.check(
        losses.source_rows(rows),
        size,
        limit=dataset.max_length,
        setting=flag("data.max_len"),
        drop=None if teaches else drop,
    )
    if (yield fault):
        yield empty_dataset.after_dropping(fault, fatal=False)


def _is_column(attribute: Any, size: int) -> bool:
    listed = isinstance(attribute, (list, tuple)) or getattr(attribute, "ndim", 0) > 0
    return bool(listed or _tables.is_table(getattr(attribute, "source", attribute))) and len(attribute) == size


def _select(column: Any, keep: list[int]) -> Any:
    if isinstance(column, (list, tuple)):
        return type(column)(column[row] for row in keep)
    if hasattr(column, "source"):  # a lazy column stays lazy, and its text stays out of memory
        return column.source.select(keep)[column.column_name]
    return column.select(keep) if _tables.is_table(column) else column[keep]
