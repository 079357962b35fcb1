from collections.abc import Mapping, Sequence

from rlguard.rules import dropped_rows
from rlguard.rules.base import Fault, Rule, Symptom, counted
from rlguard.rules.dropped_rows import Reason
from rlguard.rules.repairs import Plan, Repair

RULE = Rule(
    "identical-pair",
    "fix",
    "datasets",
    summary="Chosen and rejected are the same tokens",
    problem="Both sides of a preference pair are cut to the length limit. If they differ only in the part that is "
    "cut, or not at all, the model sees the same sequence twice.",
    harm="Such a pair has a loss of ln 2 and no gradient. It costs compute and dilutes the other pairs in its batch.",
    response="Drops exactly those pairs, the same on every rank. It only warns for streams and TRL's eval sets, and "
    "where the pair may still teach: with an SFT or NLL loss term, in CPO and ORPO, and with a loss, collator or "
    "transform of your own. Dropping changes the number of steps, so a "
    "run resumed with the rule switched differently starts at another row. OpenRLHF's eval sets are filtered too, "
    "which changes its eval metrics and the reward mean and std that it saves.",
    advice="Raise the length limit; `rlguard check` finds the one that keeps your data. Remove true duplicates.",
    reports=("https://github.com/OpenRLHF/OpenRLHF/issues/1311",),
)


DUPLICATE = Reason("chosen and rejected have the same tokens", "remove these duplicates")


def cut(setting: str, limit: object) -> Reason:
    return Reason(f"they do not differ within the {limit} tokens that {setting} keeps", f"raise {setting}")


def check(
    pairs: Mapping[int, Reason], size: int, *, drop: Plan | None, where: str = "", users_code: str = ""
) -> Fault | None:
    """`pairs` gives the reason for each identical row."""
    if not pairs:
        return None
    reasons = dropped_rows.by_reason(list(pairs), list(pairs.values()))
    first = next(iter(reasons))
    cause, fix = dropped_rows.explain(reasons) if len(reasons) > 1 else (first.cause, first.fix)
    return Fault(
        RULE,
        what=f"{len(pairs)} of {size} pairs are the same on both sides{_if_all_cut(list(reasons))}",
        where=where,
        rows=sorted(pairs),
        dataset_size=size,
        cause=cause,
        fix=fix,
        details=dropped_rows.counts(reasons) if len(reasons) > 1 else {},
        repair=Repair(drop, f"dropped; {size - len(pairs)} remain", drops_rows=True) if drop else None,
        fate="lost" if drop else "",
        users_code=users_code,
        explains=[Symptom.NO_GRADIENT] * (len(pairs) == size),
    )


def dropped_too_early(count: int, users_code: str, put_back: Plan) -> Fault:
    return Fault(
        RULE,
        what=f"{counted(count, 'dropped pair')} may still teach",
        cause=f"your own {users_code} was set after the trainer was built, and comes after this check",
        fix="none needed",
        repair=Repair(put_back, "put them back"),
        fate="restored",
        variant="put back",
    )


def in_batch(reason: Reason) -> Fault:
    return Fault(
        RULE,
        what=f"a pair in a batch is the same on both sides{_if_all_cut([reason])}; further ones are counted",
        where="a run with streamed data",
        cause=reason.cause,
        fix=reason.fix,
        variant=reason.cause,
    )


def _if_all_cut(reasons: Sequence[Reason]) -> str:
    return "" if DUPLICATE in reasons else " after truncation"
