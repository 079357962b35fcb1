from collections.abc import Iterator, Sequence

from rlguard.events import EVAL_SET, Dataset, Pairs, Reason
from rlguard.rules.base import Chain, Fault, Rule, Symptom, counted
from rlguard.rules.data import in_dataset
from rlguard.rules.repairs import Plan, Remedy, Repair, Request

RULE = Rule("identical-pair", "fix", "datasets", "Chosen and rejected are the same tokens")


DUPLICATE = Reason("chosen and rejected have the same tokens", "remove these duplicates")
_CUT = "they do not differ within"
UNKNOWN_CHECKPOINT = "the run resumes, and its checkpoint does not show whether it was made with these pairs"


def cut(setting: str, limit: object) -> Reason:
    return Reason(f"{_CUT} the {limit} tokens that {setting} keeps", f"raise {setting}")


def cut_or_duplicate(setting: str) -> Reason:
    cause = f"they have the same tokens, either in the data or after a cut at {setting}"
    return Reason(cause, f"raise {setting}, and remove the pairs that are then still the same")


@RULE.on(Pairs, needs=["identical"])
def check_batch(pairs: Pairs) -> Iterator[Fault]:
    for row, reason in pairs.identical.items():
        what = f"a pair in a batch is the same on both sides{_if_all_cut([reason])}; further ones are counted"
        chain = Chain(explains=[Symptom.NO_GRADIENT] if len(pairs.identical) == pairs.count else ())
        yield Fault(RULE, what, *reason, rows=[row], variant=reason.cause, chain=chain)


@RULE.on(Dataset, needs=["identical"])
def check(dataset: Dataset) -> Iterator[Fault]:
    pairs, size = dataset.identical, dataset.length
    if size is None:
        for reason in pairs.values():
            what = f"a pair in a batch is the same on both sides{_if_all_cut([reason])}; further ones are counted"
            yield Fault(RULE, what, *reason, in_dataset.STREAMED, variant=reason.cause)
    elif pairs:
        groups = {reason: [row for row in pairs if pairs[row] == reason] for reason in dict.fromkeys(pairs.values())}
        is_all_there_is = len(pairs) == size and not dataset.label.startswith(EVAL_SET)
        yield in_dataset.fault(
            RULE,
            dataset,
            f"{len(pairs)} of {size} pairs are the same on both sides{_if_all_cut(list(groups))}",
            in_dataset.only_or_combined(groups),
            sorted(pairs),
            details=in_dataset.counts(groups) if len(groups) > 1 else {},
            repair=Request(Remedy.DROP, sorted(pairs), f"dropped; {size - len(pairs)} remain"),
            fate="useless",
            chain=Chain(explains=[Symptom.NO_GRADIENT] if is_all_there_is else ()),
        )


def needed_after_all(
    count: int, cause: str, put_back: Plan, *, teaches: bool = False, fix: str = "none needed"
) -> Fault:
    """Describe a need for the pairs that shows only after they have been dropped."""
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


def _if_all_cut(reasons: Sequence[Reason]) -> str:
    return " after truncation" if all(each.cause.startswith(_CUT) for each in reasons) else ""
