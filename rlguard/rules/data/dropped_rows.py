from collections.abc import Iterator

from rlguard.events import Dataset
from rlguard.rules.base import Fault, Rule
from rlguard.rules.data import in_dataset

RULE = Rule(
    "dropped-rows",
    "warn",
    "datasets",
    summary="The framework discards rows without saying so",
    problem="While it prepares a dataset, the framework filters out rows that are too long, have no answer, "
    "or make the chat template fail.",
    harm="The run trains on a smaller and shorter sample than you think. A third of an ordinary dataset can go.",
    response="Warns once for each dataset, with the count for each reason and the first rows. It changes nothing.",
    advice="Raise the length limit or mend the rows. `rlguard check` shows the loss at several lengths.",
    reports=("https://github.com/huggingface/trl/issues/6668", "https://github.com/OpenRLHF/OpenRLHF/pull/1324"),
)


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
