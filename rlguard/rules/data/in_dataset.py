"""The rules about a Dataset word their faults with these."""

from collections.abc import Mapping, Sequence
from typing import Any

from rlguard.events import Dataset, Reason
from rlguard.rules.base import Fault, Rule, Share

RowsByReason = Mapping[Reason, Sequence[int]]
STREAMED = "a run with streamed data"


def fault(
    rule: Rule, dataset: Dataset, what: str, reason: Reason, rows: Sequence[int], complete: bool = True, **more: Any
) -> Fault:
    where = ", ".join(filter(None, [dataset.label, dataset.numbering]))
    share = None if dataset.length is None else Share(dataset.length, complete)
    return Fault(rule, what if complete else f"at least {what}", *reason, where, rows, of_dataset=share, **more)


def rows_in(groups: RowsByReason) -> list[int]:
    return sorted(row for rows in groups.values() for row in rows)


def combined(groups: RowsByReason) -> Reason:
    """Return one reason that gives each of these with its count."""
    reasons = [reason for reason, rows in groups.items() if rows]
    cause = "; ".join(f"in {len(groups[reason])}, {reason.cause}" for reason in reasons)
    return Reason(cause, "; ".join(dict.fromkeys(reason.fix for reason in reasons)))


def only_or_combined(groups: RowsByReason) -> Reason:
    reasons = [reason for reason, rows in groups.items() if rows]
    return reasons[0] if len(reasons) == 1 else combined(groups)


def counts(groups: RowsByReason) -> dict[str, dict[str, int]]:
    return {"reasons": {reason.cause: len(rows) for reason, rows in groups.items() if rows}}
