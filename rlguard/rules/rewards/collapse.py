import dataclasses
import math
import os
import statistics
from collections.abc import Iterator
from typing import NamedTuple

from rlguard.events import Past, Rollouts, Saved
from rlguard.rules import curves
from rlguard.rules.base import Chain, Fault, Rule, Symptom
from rlguard.rules.repairs import Remedy, Request
from rlguard.rules.rewards import falls, groups
from rlguard.rules.rewards.falls import Fall, Level

RULE = Rule("collapse", "fix", "rewards", "The reward had risen, and has fallen again", lossless=True)

_FACTORS = {curves.RATE: 1.5, curves.GAP: 3, curves.GRADIENT: 3, curves.ENTROPY: 1.5, curves.LENGTH: 1.5}
"""A curve has moved if it has grown or shrunk by so much. They only explain a fall, and never make one."""
_SHARE, _SPIKE, _LEAST_GAP = 0.2, 10, 0.05
_EFFECTS = (Symptom.FLAT_REWARDS, Symptom.NO_GRADIENT)


class Move(NamedTuple):
    curve: str
    before: float
    after: float


class History:
    def __init__(self) -> None:
        self.level = Level()
        self.flat = 0
        """So many batches in a row were low, and had only tied groups."""
        self.reported: Fault | None = None


@RULE.on(Rollouts, remembers=History, needs=["rewards"], first=True)
def check(rollouts: Rollouts, history: History) -> Iterator[Fault]:
    if not rollouts.rewards or math.isnan(mean := rollouts.past.means[curves.REWARD]):
        return
    level = history.level
    if (step := level.step + 1 if rollouts.step is None else rollouts.step) < level.step:  # train() was called again
        level, history.reported = Level(), None
        history.level = level
    level.add(step, mean)
    if level.has_a_new_peak:
        history.reported = None
    # A run without any signal cannot come back, and `no-signal` is about to ask for the cause.
    history.flat = history.flat + 1 if mean < level.limit and _is_flat(rollouts) else 0
    if not history.reported and (_is_due(history.flat) or _is_due(level.low_batches)) and level.has_dropped():
        history.reported = _fault(level.fall(), rollouts)
        yield dataclasses.replace(history.reported)
    elif history.reported and history.flat == falls.PATIENCE:
        yield dataclasses.replace(history.reported)


def _is_due(streak: int) -> bool:
    """A noisy run may stay low for long, so the test for chance is not made in every batch."""
    return streak >= falls.PATIENCE and streak % (falls.PATIENCE // 2) == 0


def _is_flat(rollouts: Rollouts) -> bool:
    usable = groups.usable(rollouts) if rollouts.groups else []
    return bool(usable) and len(groups.tied(rollouts, usable)) == len(usable)


def _fault(fall: Fall, rollouts: Rollouts) -> Fault:
    past, moves = rollouts.past, _moves(rollouts.past, fall.began)
    # The checkpoint of a step has that step's update, so it made the next step's rollouts.
    saved, had_one = past.saved_by(fall.began - 2)
    fault = Fault(
        RULE,
        what=f"the reward has fallen to {fall.now:.3g}, from a peak of {fall.peak:.3g} around step {fall.peak_step}",
        cause=f"the fall began at step {fall.began}; {_described(moves)}",
        fix=f"{_way_back(saved, had_one, fall.began)}; {_remedy(moves)}",
        details={**fall._asdict(), "checkpoint": saved.path if saved else None},
        variant=f"from step {fall.began}",
        on_every_rank=True,
        chain=Chain(explains=_EFFECTS, leaves=_EFFECTS),
    )
    if rollouts.in_order and not any(map(_is_the_policys, moves)):
        fault.cause += ". The prompts are not shuffled, so the later ones may just be harder"
        fault.routine, fault.default = True, "warn"
    elif saved and saved.rotates:
        fault.held_back = past.why_no_room(saved)
        kept = f"rotation spares {os.path.basename(saved.path)} as one extra checkpoint; the training goes on unchanged"
        fault.repair = Request(Remedy.SPARE, [saved.step], kept)
    return fault


def _moves(past: Past, began: int) -> list[Move]:
    moves = []
    for curve in (*_FACTORS, curves.AT_LIMIT):
        points = past.recent(curve)
        # The update of the step before has made the first bad rollouts.
        earlier = [value for step, value in points if step < began - 1][-falls.WINDOW :]
        later = [value for step, value in points if step >= began - 1]
        if earlier and later:
            before, after = statistics.median(earlier), statistics.median(later[-falls.PATIENCE :])
            if curve == curves.GRADIENT and max(later) > _SPIKE * max(earlier):
                after = max(later)
            moves += [move] if _is_large(move := Move(curve, before, after)) else []
    return moves


def _is_large(move: Move) -> bool:
    curve, before, after = move
    if curve == curves.AT_LIMIT:
        return abs(after - before) >= _SHARE
    has_grown, has_shrunk = after > _FACTORS[curve] * before, before > _FACTORS[curve] * after
    if curve in (curves.RATE, curves.GAP):  # a schedule's decay explains nothing
        return has_grown and (curve == curves.RATE or after > _LEAST_GAP)
    return has_grown or has_shrunk


def _is_the_policys(move: Move) -> bool:
    """Harder prompts also bring longer answers, more entropy and a smaller gradient."""
    curve, before, after = move
    if curve in (curves.LENGTH, curves.ENTROPY):
        return after < before / 4 or (curve == curves.ENTROPY and after > 4 * before)
    return curve != curves.AT_LIMIT and after > before


def _described(moves: list[Move]) -> str:
    if not moves:
        return "nothing else that rlguard follows moved with it"
    forms = {curves.AT_LIMIT: ".0%", curves.LENGTH: ".0f"}
    shown = (
        f"the {name} from {one:{forms.get(name, '.3g')}} to {other:{forms.get(name, '.3g')}}"
        for name, one, other in moves
    )
    return f"with it went {', '.join(shown)}"


def _way_back(saved: Saved | None, had_one: bool, began: int) -> str:
    if saved:
        return f"go back to {saved.path}, the last checkpoint from before the fall"
    if had_one:
        return "no checkpoint from before the fall is left, so keep more of them"
    return f"rlguard has seen no checkpoint from before step {began - 1}"


def _remedy(moves: list[Move]) -> str:
    grown = {move.curve for move in moves if move.after > move.before}
    if curves.RATE in grown:
        return "find what raised the learning rate"
    if curves.GAP in grown:
        return "check the weight sync, and correct for the engine's log-probs"
    if curves.GRADIENT in grown or any(move.curve == curves.ENTROPY for move in moves):
        return "try a lower learning rate, or a stronger KL term"
    if curves.AT_LIMIT in grown:
        return "look at why the responses no longer end within the limit"
    return "read responses from before and after, and check the reward function and the prompts of those steps"
