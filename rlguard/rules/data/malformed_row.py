from collections.abc import Iterator

from rlguard.events import Dataset, Reason
from rlguard.rules.base import Fault, Rule, quoted
from rlguard.rules.data import in_dataset

RULE = Rule("malformed-row", "raise", "datasets", "A row is null or of the wrong type")


@RULE.on(Dataset, needs=["bad_columns"], first=True)
def check(dataset: Dataset) -> Iterator[Fault]:
    for column in dataset.bad_columns[:1]:  # one fault in a row often shows in several of its columns
        name, (problem, fix) = quoted([column.name]), column.reason
        if column.is_missing:
            fault = Fault(RULE, f"the data has no column {name}", problem, fix, dataset.label)
        else:
            share = f"{len(column.rows)} of {dataset.length} rows" if dataset.length else "a row"
            what, reason = f"column {name} is unusable in {share}", Reason(f"{name} {problem}", fix)
            fault = in_dataset.fault(RULE, dataset, what, reason, column.rows, fate="useless")
        fault.details, fault.variant = {"column": column.name}, column.name
        fault.default = "raise" if column.fatal else "warn"
        yield fault


def prompt_too_long(row: int | None, where: str, tokens: int | None, setting: str, limit: int, fatal: bool) -> Fault:
    return Fault(
        RULE,
        what=f"a prompt{f' of {tokens} tokens' if tokens else ''} is too long to get any response",
        where=where,
        rows=() if row is None else [row],
        cause=f"after the environment's init() it is longer than {setting}={limit}",
        fix=f"raise {setting}, or shorten the row or what the environment adds to it",
        default="raise" if fatal else "warn",
        variant="too long",
    )
