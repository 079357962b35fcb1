from collections.abc import Mapping, Sequence

from rlguard.rules.base import EVAL_SET, Fault, Rule, Symptom, counted
from rlguard.rules.data import dropped_rows
from rlguard.rules.data.dropped_rows import Reason
from rlguard.rules.repairs import Plan, Repair

RULE = Rule(
    "identical-pair",
    "fix",
    "datasets",
    summary="Chosen and rejected are the same tokens",
    problem="Both sides of a preference pair are cut to the length limit. If they differ only in the part that is "
    "cut, or not at all, the model sees the same sequence twice.",
    harm="Such a pair has a loss of ln 2 and no gradient. It costs compute and dilutes the other pairs in its batch.",
    response="Drops exactly those pairs, the same on every rank. It only warns for streams and eval sets, where the "
    "pair may still teach (with an SFT or NLL loss term, in CPO and ORPO, and with a loss, collator or transform of "
    "your own), and where max_steps or a scheduler was fixed beforehand, so that the other pairs would be repeated or "
    "the schedule cut short. A resumed run gets the rows that its checkpoint was made with. For that, a run that "
    "drops pairs leaves a file `_rlguard_dropped_pairs_*.json` beside its checkpoints; move it with them. Where "
    "neither that nor the checkpoint shows the rows, none is dropped, and a message says so.",
    advice="Raise the length limit; `rlguard check` finds the one that keeps your data. Remove true duplicates.",
    reports=("https://github.com/OpenRLHF/OpenRLHF/issues/1311",),
)


DUPLICATE = Reason("chosen and rejected have the same tokens", "remove these duplicates")
UNKNOWN_CHECKPOINT = "the run resumes, and its checkpoint does not show whether it was made with these pairs"


def cut(setting: str, limit: object) -> Reason:
    return Reason(f"they do not differ within the {limit} tokens that {setting} keeps", f"raise {setting}")


def check(
    pairs: Mapping[int, Reason],
    size: int,
    *,
    drop: Plan | None,
    where: str = "",
    users_code: str = "",
    held_back: str = "",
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
        held_back=held_back,
        explains=[Symptom.NO_GRADIENT] if len(pairs) == size and not where.startswith(EVAL_SET) else (),
    )


def needed_after_all(
    count: int, cause: str, put_back: Plan, *, teaches: bool = False, fix: str = "none needed"
) -> Fault:
    """For what shows only after the pairs have been dropped."""
    return Fault(
        RULE,
        what=f"{counted(count, 'dropped pair')} " + ("may still teach" if teaches else "must stay in the data"),
        cause=cause,
        fix=fix,
        repair=Repair(put_back, "put them back"),
        fate="restored" if teaches else "",
        on_every_rank=True,
        variant=f"put back, as {cause}",
    )


def dropped_before(rows: Sequence[int], size: int, drop: Plan) -> Fault:
    return Fault(
        RULE,
        what=f"the checkpoint was made without {len(rows)} of these {size} pairs",
        where="numbered as the trainer holds them",
        rows=rows,
        cause="rlguard had dropped them as identical. With them, the run would repeat some rows and skip others",
        fix="let rlguard drop them again; to train on them, start a new run from the checkpoint's weights",
        repair=Repair(drop, f"dropped again; {size - len(rows)} remain", drops_rows=True),
        on_every_rank=True,
        variant="resumed",
    )


def cannot_put_back(count: int) -> Fault:
    return Fault(
        RULE,
        what=f"the run resumes without {counted(count, 'dropped pair')} that its checkpoint may have been made with",
        cause="the training set was replaced after they were dropped, so they cannot be put back",
        fix="if the run began with them, resume with RLGUARD_RULES=identical-pair=warn; otherwise with =fix",
        default="raise",
        on_every_rank=True,
        variant="replaced",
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
