from collections.abc import Sequence

from rlguard.rules.base import Fault, Rule

RULE = Rule(
    "no-loss-tokens",
    "warn",
    "datasets",
    summary="A row has no token to learn from",
    problem="Every label of a supervised row is masked: the prompt fills the length limit, the text is empty, "
    "or no turn has the role 'assistant'.",
    harm="Such rows give a loss of 0 or NaN. If all are like this, the run saves an unchanged or a ruined model.",
    response="Warns with the rows, and stops if no row has any. Packed rows are judged before packing.",
    advice="Raise the length limit, remove empty rows, or rename the answering role to 'assistant'.",
    reports=("https://github.com/huggingface/trl/issues/3927",),
)


def check(
    rows: Sequence[int], size: int, *, cause: str, fix: str, where: str = "", may_stop: bool = True
) -> Fault | None:
    if not rows:
        return None
    return Fault(
        RULE,
        what=f"{len(rows)} of {size} rows have no token that counts in the loss",
        where=where,
        rows=rows,
        dataset_size=size,
        cause=cause,
        fix=fix,
        default="raise" if may_stop and len(rows) == size else "warn",
    )


def in_batch(*, cause: str, fix: str) -> Fault:
    what = "a row in a batch has no token that counts in the loss; further ones are counted"
    return Fault(RULE, what=what, where="a run with streamed data", cause=cause, fix=fix)
