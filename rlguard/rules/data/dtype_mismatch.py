from collections.abc import Callable, Sequence
from typing import Any

from rlguard.rules.base import Fault, Rule, counted
from rlguard.rules.repairs import Edits, Repair

RULE = Rule("dtype-mismatch", "fix", "batches", "Padding would change the rows' type", lossless=True)


def check_empty_rows(rows: Sequence[Any], outcome: Any, replace: Callable[[list[Any]], Edits]) -> Fault | None:
    """Check for empty rows of another type. `outcome` is the dtype that the padded batch would have."""
    wanted = next((row.dtype for row in rows if row.numel()), outcome)
    if any(row.numel() and row.dtype == outcome for row in rows) or _same_kind(wanted, outcome):
        return None
    empty = [index for index, row in enumerate(rows) if not row.numel() and row.dtype != wanted]
    return Fault(
        RULE,
        what=f"{counted(len(empty), 'empty row')} would turn a batch of {_name(wanted)} into {_name(outcome)}",
        rows=empty,
        cause=f"a row with no tokens, such as an empty prompt or text, is {_name(outcome)}",
        fix="remove the empty prompts or texts from the data",
        repair=Repair(
            lambda: replace([row if row.numel() else row.to(wanted) for row in rows]), f"padded as {_name(wanted)}"
        ),
    )


def check_values(rows: Sequence[Any], outcome: Any) -> Fault | None:
    changed = [
        index
        for index, row in enumerate(rows)
        if not _same_kind(row.dtype, outcome) and not row.to(outcome).to(row.dtype).equal(row)
    ]
    if not changed:
        return None
    return Fault(
        RULE,
        what=f"the values of {len(changed)} of {len(rows)} rows would change on padding",
        rows=changed,
        cause=f"the batch would be {_name(outcome)}, but row {changed[0]} is {_name(rows[changed[0]].dtype)}",
        fix="build every row with the same dtype",
        default="raise",
        variant="values",
    )


def _same_kind(first: Any, second: Any) -> bool:
    return bool(first == second or (first.is_floating_point and second.is_floating_point))


def _name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")
