from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from rlguard.events import Dataset, Reason, Tokens
from rlguard.rules.base import Chain, Fault, Rule, Symptom, counted, quoted
from rlguard.rules.data import in_dataset
from rlguard.rules.tokens import cut_text

RULE = Rule("stop-token", "warn", "datasets", "The model cannot learn to stop")

ENOUGH_ROWS = 4
OVERRUN_SHARE = 0.25
"""A model writes any token now and then."""
_END = 3
"""The last tokens of an answer, among which its turn ends. A template may put a line break after that."""


@dataclass
class _Sample:
    settled: bool = False
    lengths: list[int] = field(default_factory=list)
    """Of the whole answers that have shown no stop token."""


@dataclass
class _Responses:
    seen: int = 0
    overran: int = 0
    reported: bool = False


@RULE.on(Tokens, remembers=_Sample, needs=["ids", "stop_ids"])
def check(tokens: Tokens, sample: _Sample) -> Iterator[Fault]:
    # A framework whose pairs have been seen in the making ends each side with the stop token itself.
    applies = tokens.teaches in ("answers", "text") or (tokens.teaches == "preferences" and not tokens.masks_are_known)
    if sample.settled or not applies or not tokens.stop_ids or not tokens.loss_mask:
        return
    stops, rows = set(tokens.stop_ids), list(zip(tokens.ids, tokens.loss_mask, strict=True))
    # Nothing predicts a row's first token, which is EOS too where that serves as BOS.
    taught = {each for ids, mask in rows for each, loss in zip(ids[1:], mask[1:], strict=True) if loss} & stops
    fault = _untrained(tokens, sorted(taught)) if taught else _never_taught(tokens, stops, sample)
    sample.settled = bool(taught or fault)
    if fault:
        yield fault


@RULE.on(Tokens, remembers=_Responses, needs=["ids", "ignored_stop_ids"])
def check_rollouts(tokens: Tokens, responses: _Responses) -> Iterator[Fault]:
    if responses.reported or not tokens.ignored_stop_ids or not tokens.loss_mask:
        return
    ignored = set(tokens.ignored_stop_ids)
    passed = [
        next((each for each, loss in zip(ids[:-1], mask, strict=False) if loss and each in ignored), None)
        for ids, mask in zip(tokens.ids, tokens.loss_mask, strict=True)
    ]
    rows = [row for row, each in enumerate(passed) if each is not None]
    responses.seen, responses.overran = responses.seen + len(passed), responses.overran + len(rows)
    if rows and responses.overran >= max(2, OVERRUN_SHARE * responses.seen):
        responses.reported, stop = True, passed[rows[0]]
        assert stop is not None
        all_masked = responses.overran == responses.seen and "mask_truncated" in tokens.names
        yield Fault(
            RULE,
            what=f"{responses.overran} of {responses.seen} responses so far go on after {_name(tokens, stop)}",
            rows=rows,
            cause="the model's generation_config lists it as an end, but this run's generation stops only at "
            + _names(tokens, [each for each in tokens.stop_ids or () if each not in ignored]),
            fix=f"set the tokenizer's eos_token to {_name(tokens, stop)}",
            chain=Chain(explains=[Symptom.FLAT_REWARDS] if all_masked else ()),
        )


@RULE.on(Dataset, needs=["keeps_a_stop", "cuts"])
def check_cut_rows(dataset: Dataset) -> Iterator[Fault]:
    if dataset.length and not dataset.keeps_a_stop:
        what, cut = f"none of the {dataset.length} rows keeps a stop token that counts in the loss", dataset.cuts[0]
        reason = Reason(f"each is cut at {cut.limit.setting}", cut_text.fix_for(cut, dataset.length))
        yield in_dataset.fault(RULE, dataset, what, reason, (), chain=Chain(symptom=Symptom.NO_STOP))


@RULE.on(Dataset, needs=["has_eos"])
def check_tokenizer(dataset: Dataset) -> Iterator[Fault]:
    if not dataset.has_eos:
        yield Fault(
            RULE,
            what="the tokenizer has no EOS token",
            cause="its eos_token is None, and the trainer needs one to end each answer",
            fix="set the tokenizer's eos_token to the token with which the model ends",
            default="raise",
            variant="no EOS",
        )


def _untrained(tokens: Tokens, taught: Sequence[int]) -> Fault | None:
    if tokens.teaches == "preferences" or not set(taught) <= set(tokens.untrained_stop_ids):
        return None
    return Fault(
        RULE,
        what=f"the stop token {_names(tokens, taught)} can never become the likeliest",
        cause="its row in the output layer is untrained: it is all but equal to another token's, or to the mean of "
        "all. That layer is frozen",
        fix=tokens.names.get("train_output", "train the output layer, or start from an instruct model"),
        on_every_rank=True,
    )


def _never_taught(tokens: Tokens, stops: set[int], sample: _Sample) -> Fault | None:
    assert tokens.loss_mask
    cut = tokens.cut or [False] * len(tokens.ids)
    # A label of one token is read from the logits, and not generated.
    rows = [row for row, mask in enumerate(tokens.loss_mask) if sum(mask) > 1]
    masked = {row: stop for row in rows if (stop := _masked_stop(tokens, row, stops)) is not None}
    if as_padding := [row for row, stop in masked.items() if stop == tokens.pad_id and "collator" in tokens.names]:
        cause = f"it is also the padding token, and {tokens.names['collator']} masks that wherever it stands"
        return _masked(tokens, as_padding, masked, cause, "give the tokenizer a pad_token that is not its EOS")
    whole = [row for row in rows if row in masked or not cut[row]]
    if tokens.teaches == "text" or not whole:
        return None
    if fault := _other_end(tokens, whole):
        return fault
    sample.lengths += [len(tokens.ids[row]) for row in whole]
    # Rows of one length may be the longest of sorted data, which its owner has cut.
    varied = len(sample.lengths) >= ENOUGH_ROWS and (len(set(sample.lengths)) > 1 or bool(masked))
    if not (varied or (tokens.last and tokens.shuffled)):
        return None
    if masked:
        maker = tokens.names.get("mask_maker", "the dataset")
        cause = f"the loss mask that {maker} makes ends just before it"
        fix = tokens.names.get("keep_stop", f"let {maker} keep the stop token in the loss")
        return _masked(tokens, list(masked), masked, cause, fix)
    what = f"no stop token counts in the loss of the {counted(len(sample.lengths), 'answer')} so far"
    return Fault(RULE, what, *_why_absent(tokens, stops, sample.lengths), rows=whole, on_every_rank=True)


def _why_absent(tokens: Tokens, stops: set[int], lengths: Sequence[int]) -> Reason:
    cause = f"they end without {_names(tokens, sorted(stops))}"
    fix = tokens.names.get("add_stop", f"end each answer with {_names(tokens, (tokens.stop_ids or ())[:1])}")
    if tokens.pad_id in stops and "collator" in tokens.names:
        cause += f", unless {tokens.names['collator']} has taken that for padding"
        fix += ", and give the tokenizer a pad_token that is not its EOS"
    if tokens.limit is None and len(lengths) > 1 and len(set(lengths)) == 1:
        cause += f". Each of these rows has {lengths[0]} tokens"
        fix += ". If they are cut to that length, raise it"
    return Reason(cause, fix)


def _masked_stop(tokens: Tokens, row: int, stops: set[int]) -> int | None:
    """Return a masked stop token that directly follows tokens which carry loss."""
    assert tokens.loss_mask
    pairs = zip(tokens.ids[row][1:], tokens.loss_mask[row], strict=False)
    return next((each for each, after_loss in pairs if after_loss and each in stops), None)


def _masked(tokens: Tokens, rows: list[int], stops: dict[int, int], cause: str, fix: str) -> Fault:
    what = f"the stop token {_name(tokens, stops[rows[0]])} is masked out of the loss"
    return Fault(RULE, what=what, rows=rows, cause=cause, fix=fix, on_every_rank=True)


def _other_end(tokens: Tokens, rows: Sequence[int]) -> Fault | None:
    """Every answer ends on one special token, which the chat template writes."""
    ends = {_closing_token(tokens, row) for row in rows}
    end = ends.pop()
    if ends or end is None or tokens.special_tokens[end] not in tokens.chat_template:
        return None
    setting = tokens.names.get("eos", "eos_token in tokenizer_config.json")
    return Fault(
        RULE,
        what=f"answers end with {_name(tokens, end)}, at which generation does not stop",
        rows=rows,
        cause=f"the chat template ends a turn with it, but the tokenizer and the model end at "
        f"{_names(tokens, tokens.stop_ids or ())}",
        fix=tokens.names.get("set_stop", f"set {setting} to {_name(tokens, end)}"),
        on_every_rank=True,
    )


def _closing_token(tokens: Tokens, row: int) -> int | None:
    """Return the special token that ends the turn. One that a stop token follows only closes a tool call or such."""
    assert tokens.loss_mask
    ids, taught = tokens.ids[row], [at for at, loss in enumerate(tokens.loss_mask[row]) if loss]
    at = next((at for at in reversed(taught[-_END:]) if ids[at] in tokens.special_tokens), None)
    return None if at is None or set(ids[at : at + 2]) & set(tokens.stop_ids or ()) else ids[at]


def _name(tokens: Tokens, token: int) -> str:
    return quoted([tokens.special_tokens[token]]) if token in tokens.special_tokens else f"the id {token}"


def _names(tokens: Tokens, ids: Sequence[int]) -> str:
    return " or ".join(_name(tokens, each) for each in ids)
