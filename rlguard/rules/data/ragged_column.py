import math
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

from rlguard.rules.base import Fault, Rule, quoted
from rlguard.rules.repairs import Plan, Repair

RULE = Rule("ragged-column", "fix", "batches", "A column's shape depends on the batch", lossless=True)


def reshaped(keys: Sequence[str], plan: Plan) -> Fault:
    return Fault(
        RULE,
        what="a column's shape depends on the lengths in the batch",
        cause="numpy stacks lists of equal length, so batches cannot be joined once the lengths differ",
        fix="none needed",
        repair=Repair(plan, "reshaped to one cell per row"),
        details={"columns": keys},
        routine=True,
    )


def clashing(shapes: Mapping[str, Sequence[tuple[int, ...]]], plan: Plan) -> Fault:
    key = next(iter(shapes))
    return Fault(
        RULE,
        what=f"the cells of {quoted(shapes)} differ in shape and cannot be stacked",
        cause=f"{quoted([key])} has the shapes {', '.join(map(str, list(dict.fromkeys(shapes[key]))[:4]))}",
        fix="none needed; or store one object per row in that column",
        repair=Repair(plan, "kept as one cell per row"),
        variant="clash",
    )


def sparse(keys: Sequence[str], setting: str, plan: Plan, filler: str = "NaN, '' or None") -> Fault:
    return Fault(
        RULE,
        what=f"only some rows have the reward keys {quoted(keys)}",
        cause="the reward function returns different keys for different rows",
        fix=f"return the same keys for every row from {setting}",
        repair=Repair(plan, f"filled the gaps with {filler}"),
        variant="sparse",
    )


def gaps_in_validation(keys: Sequence[str], plan: Plan) -> Fault:
    return Fault(
        RULE,
        what=f"only some rows of a validation have the reward keys {quoted(keys)}",
        cause="their gaps were filled with NaN",
        fix="none needed",
        repair=Repair(plan, "worked out their metrics from the rows that have them"),
        variant="validation",
        routine=True,
    )


def text_in_union(keys: Sequence[str], plan: Plan) -> Fault:
    return Fault(
        RULE,
        what=f"both sides of a union hold the same text in {quoted(keys)}",
        cause="the union tests the columns for NaN, which numpy refuses to do for text",
        fix="none needed; or make those arrays with dtype=object",
        repair=Repair(plan, "joined the batches"),
        variant="union",
    )


def filler(example: Any) -> Any:
    """Validation code averages whatever is not text, so None would crash it."""
    if isinstance(example, str):
        return ""
    return math.nan if isinstance(example, Real) or getattr(example, "shape", None) == () else None
