from rlguard.rules.base import Fault, Rule
from rlguard.rules.data import dropped_rows
from rlguard.rules.repairs import Plan, Repair

RULE = Rule(
    "empty-dataset",
    "raise",
    "datasets",
    summary="A dataset has no rows left",
    problem="A training or eval set is empty, from the start or after filtering.",
    harm="The run crashes with an unrelated error, sometimes many steps in, or finishes having trained nothing.",
    response="Stops, and says where the rows went. It only warns where an empty set may be harmless, as an eval set "
    "often is. An OpenRLHF dataset built from no rows comes out empty, with a warning, instead of crashing.",
    advice="Check the data path and the column names, or raise the length limit.",
    reports=("https://github.com/OpenRLHF/OpenRLHF/issues/860",),
    lossless=True,
)


def _emptied(lost: dict[dropped_rows.Reason, list[int]], size: int, *, fatal: bool, where: str, gone: bool) -> Fault:
    cause, fix = dropped_rows.explain(lost)
    return Fault(
        RULE,
        what=f"all {size} rows were dropped",
        where=where,
        rows=sorted(row for rows in lost.values() for row in rows),
        dataset_size=size,
        rows_are_gone=gone,
        fate="lost" if gone else "",
        cause=cause,
        fix=fix,
        details=dropped_rows.counts(lost),
        default="raise" if fatal else "warn",
    )


def check_filter(
    lost: dict[dropped_rows.Reason, list[int]], size: int, *, fatal: bool, where: str = ""
) -> Fault | None:
    """What a filter did: `dropped-rows` if it left some, this rule if it left none."""
    if size and sum(map(len, lost.values())) == size:
        return _emptied(lost, size, fatal=fatal, where=where, gone=True)
    return dropped_rows.check(lost, size, where)


def after_dropping(fault: Fault | None, *, fatal: bool) -> Fault | None:
    """If rlguard's own repair of that fault left nothing."""
    if fault is None or len(fault.rows) != fault.dataset_size:
        return None
    reason = dropped_rows.Reason(f"rlguard dropped them under {fault.rule.name}: {fault.cause}", fault.fix)
    return _emptied({reason: list(fault.rows)}, len(fault.rows), fatal=fatal, where=fault.where, gone=False)


def found(role: str, *, cause: str, fix: str, fatal: bool = True, repair: Plan | None = None) -> Fault:
    return Fault(
        RULE,
        what=f"the {role} has 0 rows",
        dataset_size=0,
        cause=cause,
        fix=fix,
        default="fix" if repair else "raise" if fatal else "warn",
        repair=Repair(repair, "built an empty dataset") if repair else None,
    )
