from rlguard.rules.base import Fault, Rule

RULE = Rule("empty-batch", "raise", "batches", "A batch has no rows")


def found(caller: str) -> Fault:
    return Fault(
        RULE,
        what="the batch has 0 rows",
        where=f"called from {caller}",
        cause="the step that built it produced no rows, or filtered them all out",
        fix="check that step's filters and batch size, and the log above for an error that it swallowed",
        details={"caller": caller},
    )
