from collections.abc import Sequence
from dataclasses import dataclass

from rlguard.rules.base import Fault, Rule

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


@dataclass(frozen=True)
class Reason:
    cause: str
    fix: str


def too_long(part: str, setting: str, limit: object) -> Reason:
    return Reason(f"{part} is too long for {setting}={limit}", f"raise {setting}")


def check(lost: dict[Reason, list[int]], size: int, where: str = "") -> Fault | None:
    rows = sorted(row for rows in lost.values() for row in rows)
    if not rows:
        return None
    cause, fix = explain(lost)
    return Fault(
        RULE,
        what=f"the framework dropped {len(rows)} of {size} rows; {size - len(rows)} remain",
        where=where,
        rows=rows,
        dataset_size=size,
        rows_are_gone=True,
        fate="lost",
        cause=cause,
        fix=fix,
        details=counts(lost),
    )


def in_stream(reason: Reason, where: str) -> Fault:
    what = "the framework dropped a streamed row; further ones are counted"
    return Fault(RULE, what=what, where=where, cause=reason.cause, fix=reason.fix, variant=where)


def explain(lost: dict[Reason, list[int]]) -> tuple[str, str]:
    reasons = [reason for reason, rows in lost.items() if rows]
    cause = "; ".join(f"in {len(lost[reason])}, {reason.cause}" for reason in reasons)
    return cause, "; ".join(dict.fromkeys(reason.fix for reason in reasons))


def counts(lost: dict[Reason, list[int]]) -> dict[str, dict[str, int]]:
    return {"reasons": {reason.cause: len(rows) for reason, rows in lost.items() if rows}}


def by_reason(rows: Sequence[int], reasons: Sequence[Reason]) -> dict[Reason, list[int]]:
    lost: dict[Reason, list[int]] = {}
    for row, reason in zip(rows, reasons, strict=True):
        lost.setdefault(reason, []).append(row)
    return lost
