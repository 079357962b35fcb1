from collections.abc import Iterator

from rlguard.events import Dataset, Reason
from rlguard.rules.base import Fault, Rule, Share
from rlguard.rules.data import in_dataset
from rlguard.rules.repairs import Remedy, Request

RULE = Rule("empty-dataset", "raise", "datasets", "A dataset has no rows left", lossless=True)


@RULE.on(Dataset, needs=["dropped"])
def check_what_is_left(dataset: Dataset) -> Iterator[Fault]:
    rows, groups = in_dataset.rows_in(dataset.dropped), dataset.dropped
    if not rows or len(rows) != dataset.length:
        return
    if dataset.dropped_by_rlguard:
        cause, fix = in_dataset.only_or_combined(groups)
        groups = {Reason(f"rlguard dropped them under identical-pair: {cause}", fix): rows}
    yield in_dataset.fault(
        RULE,
        dataset,
        f"all {len(rows)} rows were dropped",
        in_dataset.combined(groups),
        rows,
        fate="" if dataset.dropped_by_rlguard else "dropped",
        details=in_dataset.counts(groups),
        default="raise" if dataset.is_needed else "warn",
    )


@RULE.on(Dataset, needs=["why_empty"])
def check_length(dataset: Dataset) -> Iterator[Fault]:
    if dataset.length == 0:
        fault = Fault(RULE, f"the {dataset.label or 'dataset'} has 0 rows", *dataset.why_empty, of_dataset=Share(0))
        if not dataset.is_needed:  # it is only a warning unless the framework has crashed on it
            fault.default, fault.repair = "fix", Request(Remedy.BUILD_EMPTY, (), "built an empty dataset")
        yield fault
