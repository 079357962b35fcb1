from collections.abc import Iterator, Sequence

from rlguard.events import Tokens
from rlguard.rules.base import Fault, Rule, Symptom

RULE = Rule(
    "no-loss-tokens",
    "warn",
    "datasets",
    summary="A row has no token to learn from",
    problem="Every label of a supervised row is masked: the prompt fills the length limit, the text is empty, "
    "no turn has the role 'assistant', or a collator looks for a marker that never occurs.",
    harm="Such rows give a loss of 0 or NaN. If all are like this, the run saves an unchanged or a ruined model.",
    response="Warns with the rows, and stops if no row has any. Judged from a sample of batches, it only warns. "
    "Packed rows are judged before packing.",
    advice="Raise the length limit, remove empty rows, rename the answering role to 'assistant', or mend the marker.",
    reports=("https://github.com/huggingface/trl/issues/3927",),
)


def check(
    rows: Sequence[int],
    size: int,
    *,
    cause: str,
    fix: str,
    where: str = "",
    may_stop: bool = True,
    complete: bool = True,
) -> Fault | None:
    if not rows:
        return None
    return Fault(
        RULE,
        what=f"{'' if complete else 'at least '}{len(rows)} of {size} rows have no token that counts in the loss",
        where=where,
        rows=rows,
        dataset_size=size,
        fate="lost",
        complete=complete,
        cause=cause,
        fix=fix,
        default="raise" if may_stop and len(rows) == size else "warn",
        explains=[Symptom.NAN_LOSS, *[Symptom.NO_GRADIENT] * (len(rows) == size)],
    )


@RULE.on(Tokens, needs="limit")
def check_sample(tokens: Tokens) -> Iterator[Fault]:
    if RULE.name in tokens.surveyed or tokens.teaches == "rollouts":
        return
    masks = tokens.loss_mask or ()
    if rows := [row for row, mask in enumerate(masks) if not any(mask)]:
        full = all(len(masks[row]) == tokens.limit for row in rows)
        setting, maker = tokens.names.get("max_length"), tokens.names.get("mask_maker", "the dataset")
        yield Fault(
            RULE,
            what=f"{len(rows)} of {len(masks)} rows in a batch have no token that counts in the loss",
            rows=rows,
            cause=f"masked tokens fill {setting}={tokens.limit}" if full else f"{maker} masks all their labels",
            fix=f"raise {setting}" if full else f"check how {maker} finds the answer",
            explains=[Symptom.NAN_LOSS, *[Symptom.NO_GRADIENT] * (len(rows) == len(masks))],
        )


def in_batch(*, cause: str, fix: str) -> Fault:
    what = "a row in a batch has no token that counts in the loss; further ones are counted"
    return Fault(RULE, what=what, where="a run with streamed data", cause=cause, fix=fix, explains=[Symptom.NAN_LOSS])
