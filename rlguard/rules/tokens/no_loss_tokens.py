from collections.abc import Iterator

from rlguard.events import Dataset, Tokens
from rlguard.rules.base import Chain, Fault, Rule, Symptom
from rlguard.rules.data import in_dataset

RULE = Rule("no-loss-tokens", "warn", "datasets", "A row has no token to learn from")


@RULE.on(Dataset, needs=["without_loss"])
def check_dataset(dataset: Dataset) -> Iterator[Fault]:
    groups, size = dataset.without_loss, dataset.length
    rows = in_dataset.rows_in(groups)
    if size is None:
        what = "a row in a batch has no token that counts in the loss; further ones are counted"
        for reason in (reason for reason, own in groups.items() for _ in own):
            yield Fault(RULE, what, *reason, in_dataset.STREAMED, chain=_chain(is_every_row=False))
    elif rows:
        yield in_dataset.fault(
            RULE,
            dataset,
            f"{len(rows)} of {size} rows have no token that counts in the loss",
            in_dataset.only_or_combined(groups),
            rows,
            dataset.all_were_tried,
            fate="useless",
            default="raise" if dataset.is_needed and len(rows) == size else "warn",
            chain=_chain(len(rows) == size),
        )


@RULE.on(Tokens, needs=["loss_mask"])
def check_sample(tokens: Tokens) -> Iterator[Fault]:
    if tokens.masks_are_known or tokens.teaches == "rollouts":
        return
    masks = tokens.loss_mask or ()
    if rows := [row for row, mask in enumerate(masks) if not any(mask)]:
        full = all(len(masks[row]) == tokens.limit for row in rows)
        setting, maker = tokens.names.get("max_length", "the limit"), tokens.names.get("mask_maker", "the dataset")
        yield Fault(
            RULE,
            what=f"{len(rows)} of {len(masks)} rows in a batch have no token that counts in the loss",
            rows=rows,
            cause=f"masked tokens fill {setting}={tokens.limit}" if full else f"{maker} masks all their labels",
            fix=f"raise {setting}" if full else f"check how {maker} finds the answer",
            chain=_chain(len(rows) == len(masks)),
        )


def _chain(is_every_row: bool) -> Chain:
    return Chain([Symptom.NAN_LOSS, Symptom.NO_GRADIENT] if is_every_row else [Symptom.NAN_LOSS])
