from collections.abc import Callable, Sequence

from rlguard.rules.base import Fault, Repair, Rule

RULE = Rule(
    "identical-pair",
    "fix",
    summary="Chosen and rejected are the same tokens",
    problem="Both sides of a preference pair are cut to the length limit. If they differ only in the part that is "
    "cut, or not at all, the model sees the same sequence twice.",
    harm="Such a pair has a loss of ln 2 and no gradient. It costs compute and dilutes the other pairs in its batch.",
    response="Drops exactly those pairs, the same on every rank. It only warns for TRL's eval sets, and where the "
    "pair still teaches, as with an SFT or NLL loss term, CPO and ORPO. Dropping changes the number of steps, so a "
    "run resumed with the rule switched differently starts at another row. OpenRLHF's eval sets are filtered too, "
    "which changes its eval metrics and the reward mean and std that it saves.",
    advice="Raise the length limit; `rlguard check` finds the one that keeps your data. Remove true duplicates.",
    reports=("https://github.com/OpenRLHF/OpenRLHF/issues/1311",),
)


def check(
    rows: Sequence[int],
    size: int,
    *,
    limit: int | None,
    setting: str,
    drop: Callable[[], None] | None,
    where: str = "",
) -> Fault | None:
    if not rows:
        return None
    cause, fix = _cause_and_fix(limit, setting)
    return Fault(
        RULE,
        what=f"{len(rows)} of {size} pairs are the same on both sides" + " after truncation" * bool(limit),
        where=where,
        rows=rows,
        dataset_size=size,
        cause=cause,
        fix=fix,
        repair=Repair(drop, f"dropped; {size - len(rows)} remain") if drop else None,
    )


def in_stream(*, limit: int | None, setting: str, drop: bool, where: str) -> Fault:
    cause, fix = _cause_and_fix(limit, setting)
    return Fault(
        RULE,
        what="a streamed pair is the same on both sides",
        where=where,
        cause=cause,
        fix=fix,
        repair=Repair(lambda: None, "dropped; further ones are dropped and counted") if drop else None,
        variant=where,
    )


def _cause_and_fix(limit: int | None, setting: str) -> tuple[str, str]:
    if not limit:
        return "chosen and rejected have the same tokens", "remove these pairs from the data"
    return f"they do not differ within the {limit} tokens that {setting} keeps", f"raise {setting}"
