from collections.abc import Iterator

from rlguard.events import Dataset
from rlguard.rules.base import Fault, Rule
from rlguard.rules.data import in_dataset

RULE = Rule("dropped-rows", "warn", "datasets", "The framework discards rows without saying so")


@RULE.on(Dataset, needs=["dropped"])
def check(dataset: Dataset) -> Iterator[Fault]:
    rows, size = in_dataset.rows_in(dataset.dropped), dataset.length
    if rows and size is None:
        what, reason = "the framework dropped a streamed row; further ones are counted", next(iter(dataset.dropped))
        yield in_dataset.fault(RULE, dataset, what, reason, (), variant=dataset.label)
    elif size and 0 < len(rows) < size:  # if none is left, that is `empty-dataset`
        what = f"the framework dropped {len(rows)} of {size} rows; {size - len(rows)} remain"
        reason, details = in_dataset.combined(dataset.dropped), in_dataset.counts(dataset.dropped)
        yield in_dataset.fault(RULE, dataset, what, reason, rows, fate="dropped", details=details)
