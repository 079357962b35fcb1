import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from rlguard.events import Dataset, Reason, Tokens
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
        what = f"{len(rows)} of {len(masks)} rows in a batch have no token that counts in the loss"
        reason = _why_masked(tokens, {len(masks[row]) for row in rows}, max(map(len, masks)))
        yield Fault(RULE, what, *reason, rows=rows, chain=_chain(len(rows) == len(masks)))


@dataclass
class _OnlyEnds:
    rows: int = 0
    settled: bool = False


@RULE.on(Tokens, remembers=_OnlyEnds, needs=["ids", "loss_mask", "stop_ids"])
def check_for_more_than_the_end(tokens: Tokens, seen: _OnlyEnds) -> Iterator[Fault]:
    """A mask may hide an answer and keep its stop token. A few answers may rightly be empty, but not all."""
    if seen.settled or tokens.masks_are_known or tokens.teaches != "answers":
        return
    taught = [list(itertools.compress(*row)) for row in zip(tokens.ids, tokens.loss_mask or (), strict=True)]
    seen.rows += len(taught)
    # A template may put a line break after the stop token.
    seen.settled = not all(0 < len(ids) <= 2 and ids[0] in (tokens.stop_ids or ()) for ids in taught)
    if tokens.last and not seen.settled and seen.rows > 1:
        maker = tokens.names.get("mask_maker", "the dataset")
        yield Fault(
            RULE,
            what=f"in each of the first {seen.rows} rows, only the stop token counts in the loss",
            cause=f"their answers are empty, or {maker} masks them",
            fix=tokens.names.get("find_answer", f"check how {maker} finds the answer"),
            on_every_rank=True,
            variant="only the end",
        )


def _why_masked(tokens: Tokens, lengths: set[int], longest: int) -> Reason:
    setting, maker = tokens.names.get("max_length", "the limit"), tokens.names.get("mask_maker", "the dataset")
    if lengths == {tokens.limit}:
        return Reason(f"masked tokens fill {setting}={tokens.limit}", f"raise {setting}")
    cause, fix = (
        f"{maker} masks all their labels",
        tokens.names.get("find_answer", f"check how {maker} finds the answer"),
    )
    if tokens.limit is None and lengths == {longest}:
        return Reason(f"{cause}. No row is longer than their {longest} tokens", f"{fix}, and whether a cut removes it")
    return Reason(cause, fix)


def _chain(is_every_row: bool) -> Chain:
    return Chain([Symptom.NAN_LOSS, Symptom.NO_GRADIENT] if is_every_row else [Symptom.NAN_LOSS])
