import math
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

from rlguard.events import Reason, Trajectories
from rlguard.rules.base import Chain, Fault, Rule, Symptom, counted
from rlguard.rules.tokens import sampled
from rlguard.rules.tokens.sampled import Placed

RULE = Rule("unsampled-token", "warn", "generation", "Tokens that the policy did not sample carry loss")

_ROUNDING = 1e-3
"""A log-prob may pass through 16 bits on its way, and then keeps three digits."""
_EXPLAINS_A_GAP = 0.05
"""A smaller share of tokens with wrong log-probs cannot make the gap that `policy-mismatch` reports."""

Kind = Literal["foreign", "retokenised", "log-probs"]


class Flaw(NamedTuple):
    kind: Kind
    turn: int
    """How many of the row's turns have begun by then."""
    tokens: int


@RULE.on(Trajectories, needs=["ids", "loss_mask", "turns"])
def check(batch: Trajectories) -> Iterator[Fault]:
    compared = {row: flaws for row in range(batch.size) if (flaws := _Row(batch, row).flaws()) is not None}
    with_loss = sum(sum(batch.loss_mask[row]) for row in compared)
    for kind in dict.fromkeys(flaw.kind for flaws in compared.values() for flaw in flaws):
        found = {row: own for row, flaws in compared.items() if (own := [each for each in flaws if each.kind == kind])}
        yield _fault(batch, kind, found, len(compared), with_loss)


class _Row:
    def __init__(self, batch: Trajectories, row: int) -> None:
        self._ids, self._mask = tuple(batch.ids[row]), batch.loss_mask[row]
        self._log_probs = batch.log_probs[row] if batch.log_probs else None
        self._turns, self._tokenizer = batch.turns, batch.tokenizer
        self._placed = sampled.place_by_context(self._ids, self._turns)

    def flaws(self) -> list[Flaw] | None:
        """Return None for a row that has nothing to do with these turns, or no loss."""
        if not any(self._mask):
            return None
        if self._unexplained():
            self._placed += sampled.place_by_content(self._ids, self._turns, self._placed)
        flaws = [flaw for stretch in self._unexplained() if (flaw := self._explain(stretch))]
        if not any(each.end > each.start for each in self._placed) and "retokenised" not in (
            each.kind for each in flaws
        ):
            return None
        return flaws + list(self._wrong_log_probs())

    def _unexplained(self) -> list[range]:
        rest = list(self._mask)
        for start, end, _ in self._placed:
            rest[start:end] = [False] * (end - start)
        return list(sampled.stretches(rest))

    def _explain(self, stretch: range) -> Flaw | None:
        whole = next(each for each in sampled.stretches(self._mask) if stretch.start in each)
        if self._is_stop(whole[-1]):  # frameworks close a turn that a stop string has ended
            whole = whole[:-1]
            stretch = range(stretch.start, min(stretch.stop, whole.stop))
        if not stretch or sampled.is_part_of_a_turn(self._ids[whole.start : whole.stop], self._turns):
            return None
        begun = self._turns_begun_by(stretch.start)
        if changed := self._retokenised(stretch, whole):
            return Flaw("retokenised", max(begun, 1), changed)
        # What lies before the first request may have been sampled for another rollout, as in a tree search.
        if not begun and stretch.start > 1 and not self._has_no_log_probs(stretch):
            return None
        return Flaw("foreign", begun, len(stretch))

    def _retokenised(self, stretch: range, whole: range) -> int:
        """Return how many tokens differ, if the row spells a turn's text in other tokens."""
        if self._tokenizer is None:
            return 0
        for start, _, turn in (each for each in self._placed if whole.start <= each.start <= stretch.start == each.end):
            own = self._ids[start : whole.stop]
            text, sampled_text = self._text(own), self._text(turn.ids)
            if text and sampled_text.startswith(text) and len(turn.ids) > stretch.start - start:
                without_stop = turn.ids[:-1] if turn.ids[-1] == self._eos else turn.ids
                return max(whole.stop - stretch.start - sampled.shared_start(own[::-1], without_stop[::-1]), 1)
        return 0

    def _wrong_log_probs(self) -> Iterator[Flaw]:
        if (own := self._log_probs) is None:
            return
        first = len(self._ids) - len(own)
        for start in sorted({each.start for each in self._placed}):
            rivals = [each for each in self._placed if each.start == start]
            longest = max(each.end for each in rivals)
            counts = [self._differing(each, own, first) for each in rivals if each.end == longest]
            if min(counts):
                yield Flaw("log-probs", self._turns_begun_by(start), min(counts))

    def _differing(self, placed: Placed, own: Sequence[float], first: int) -> int:
        start, end, turn = placed
        if turn.log_probs is None or start < first or own[start - first : end - first] == turn.log_probs[: end - start]:
            return 0
        return sum(
            self._mask[at] and not self._is_stop(at) and abs(own[at - first] - engines) > _ROUNDING + abs(engines) / 100
            for at, engines in zip(range(start, end), turn.log_probs, strict=False)
        )

    def _has_no_log_probs(self, stretch: range) -> bool:
        first = len(self._ids) - len(self._log_probs or ())
        own = self._log_probs[max(stretch.start - first, 0) : max(stretch.stop - first, 0)] if self._log_probs else ()
        return bool(own) and all(each == 0 or math.isnan(each) for each in own)

    def _turns_begun_by(self, place: int) -> int:
        """A request that only goes on with an interrupted answer begins no turn."""
        continued = {each.end for each in self._placed if each.start < each.end == each.start + len(each.turn.ids)}
        starts = {each.start for each in self._placed if each.start <= place} - continued
        return len(starts)

    @property
    def _eos(self) -> Any:
        return getattr(self._tokenizer, "eos_token_id", None)

    def _is_stop(self, place: int) -> bool:
        return bool(self._ids[place] == self._eos)

    def _text(self, ids: Sequence[int]) -> str:
        """Decoding and encoding again also loses special tokens and white space."""
        return "".join(self._tokenizer.decode(list(ids), skip_special_tokens=True).split())


def _fault(batch: Trajectories, kind: Kind, found: dict[int, list[Flaw]], compared: int, with_loss: int) -> Fault:
    tokens, first = sum(each.tokens for flaws in found.values() for each in flaws), next(iter(found.values()))[0]
    rollouts = "a rollout" if compared == 1 else f"{len(found)} of {compared} rollouts that were compared"
    state = "have another log-prob than the engine gave" if kind == "log-probs" else "were not sampled"
    if kind == "foreign":
        where = f"after turn {first.turn}" if first.turn else "before the first turn"
    else:
        where = f"in turn {first.turn}"
    has_log_probs = any(batch.log_probs[row] is not None for row in found) if batch.log_probs else False
    return Fault(
        RULE,
        f"in {rollouts}, {tokens} of the {counted(with_loss, 'token')} with loss {state}",
        *_reason(kind, batch),
        where=where,
        rows=list(found),
        details={"tokens": tokens, "turn": first.turn},
        variant=kind,
        chain=Chain([Symptom.ENGINE_GAP] if has_log_probs and tokens >= _EXPLAINS_A_GAP * with_loss else ()),
    )


def _reason(kind: Kind, batch: Trajectories) -> Reason:
    maker, mask = batch.names.get("maker", "the agent"), batch.names.get("loss_mask", "the loss mask")
    if kind == "foreign":
        cause = (
            f"{mask} covers tokens that the engine never returned, so the policy is trained on text that it was given"
        )
        return Reason(cause, f"in {maker}, give each token that is not the engine's a 0 in {mask} as it is appended")
    if kind == "retokenised":
        fix = batch.names.get("keep_ids", f"in {maker}, append the engine's own token ids instead of encoding its text")
        return Reason("they spell the sampled text in other tokens, as after decoding it and encoding it again", fix)
    cause = "the tokens are the sampled ones, so their log-probs have been shifted or replaced"
    return Reason(cause, f"in {maker}, keep one log-prob for each token, also for those that carry no loss")
