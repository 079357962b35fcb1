"""Follows one optimizer through a run, and turns that into Step and Weights events.

Every rank makes the same calls, and what decides on a look is the same on all of them.
"""

import math
import time
import weakref
from collections import deque
from collections.abc import Generator, Sequence
from typing import Any

from rlguard.events import Step, Weights
from rlguard.frameworks import _weights
from rlguard.frameworks._rates import Rates
from rlguard.rules import frozen_weights, lost_update
from rlguard.rules.repairs import Plan, Remedy
from rlguard.runtime import own_rules
from rlguard.runtime.guard import Emit, Steps
from rlguard.runtime.host import Peers

_EARLY_LOOKS = (1, 2, 4, 8, 16, 32, 64)
_LOOK_EVERY = 100
_PATIENCE = 30.0
"""Seconds for which a rank waits for the others' findings. They have just taken a step together."""
_MOST_WAITS = 3
"""In vain and in a row. A rank may be late once, but one whose guard has failed never answers."""
_MILLION = 10**6


class Progress:
    def __init__(self, optimizer: Any, peers: Peers, *, role: str = "model", from_rewards: bool = False) -> None:
        self.optimizer = weakref.ref(optimizer)
        self.losses: deque[Any] = deque(maxlen=4096)
        """Those of this step's micro-batches, as the parts of a sum."""
        self._peers, self._role, self._from_rewards = peers, role, from_rewards
        self._basic, self._rates = weakref.ref(_weights.basic(optimizer)), Rates()
        self._steps = self._skipped = self._skipped_by_scaler = self._full_rate_steps = 0
        self._any_gradient: bool | None = None
        self._bad_update = self._due = self._moved = False
        self._vain_waits = 0
        self._settled, self._sound_at = False, 0.0
        self._sample: _weights.Sample | None = None
        self._kept: Any = None
        parts = self._parts() or []
        self._half_precision, self._adam = _weights.half_precision(parts), _weights.is_adam(optimizer)
        self._sizes = [each.numel() for each in parts]
        self._start = (_weights.checksums(parts), _weights.faults(parts)) if parts else None

    def passes(self, norm: Any) -> bool:
        """Counts a sound step of a run that is known to learn, which needs no event. False for any other step."""
        if not self._settled or self._due or not math.isfinite(sum(_weights.to_host((norm, *self.losses)))):
            return False
        self.losses.clear()
        self._steps += 1
        self._due, self._sound_at = self._is_time_to_look(), time.time()
        return True

    def prepare(self) -> None:
        """Just before the optimizer's update."""
        self._rates.note(self._basic())
        measuring = self._full_rate_steps < lost_update.STEPS and self._rates.is_full
        self._sample = _weights.Sample(self.optimizer()) if measuring and self._half_precision and self._adam else None

    def before_update(
        self, norms: Sequence[Any], skip: Plan, **fields: Any
    ) -> Generator[Any, bool, tuple[float | None, bool]]:
        """`norms` are those of the gradient's parts. Gives the whole norm, and whether rlguard skips the update."""
        norm, loss, measured = self._read(norms)
        if measured is not None:
            yield self._look("step", measured, urgent=norm is not None and not math.isfinite(norm))
        step = self._step(self._steps + 1, norm, loss, skipped=False, can_skip=not self._vain_waits, **fields)
        return norm, (yield Emit(step, {Remedy.SKIP: lambda _: skip()}))

    def count(self, norm: float | None, *, skipped: bool, scaled: bool = False) -> None:
        """Just after the update, or in its place."""
        sample, self._sample = self._sample, None
        self._steps += 1
        self._due = self._is_time_to_look()
        sound = norm is not None and math.isfinite(norm)
        learns = self._moved and self._full_rate_steps >= frozen_weights.PATIENCE
        self._settled = sound and learns and not own_rules.listening(Step)  # a user's rule gets every step
        if skipped:
            self._skipped += 1
            self._skipped_by_scaler += scaled
            return
        if norm is not None:
            self._any_gradient = self._any_gradient or norm != 0
            self._bad_update |= not math.isfinite(norm)
        if self._rates.is_full:
            self._full_rate_steps += 1
            self._due |= self._full_rate_steps in (lost_update.STEPS, frozen_weights.PATIENCE)
        if sample and (kept := sample.compare()) is not None:
            self._kept = kept if self._kept is None else self._kept + kept.to(self._kept.device)

    def after_update(
        self, norms: Sequence[Any], *, skips: bool | None, scaled: bool = False, silent: bool = False, **fields: Any
    ) -> Steps:
        """For a framework that does not wait. It `skips` a gradient that is not finite. `silent` gives no Step."""
        norm, loss, measured = self._read(norms)
        bad = norm is not None and not math.isfinite(norm)
        self.count(norm, skipped=bad and skips is not False, scaled=scaled)
        if measured is not None:
            look = self._look("step", measured)
            yield look
            if bad and look.event.finite is False:  # type: ignore[attr-defined]
                skips = None  # DeepSpeed without ZeRO counts such a step as skipped, and applies it
        if not silent:
            yield Emit(self._step(self._steps, norm, loss, skipped=skips and bad, scaled=scaled, **fields))

    def look(self, occasion: str) -> Emit:
        return self._look(occasion, _weights.to_host(self._measure()))

    def _is_time_to_look(self) -> bool:
        return self._steps in _EARLY_LOOKS or self._steps % _LOOK_EVERY == 0

    def _step(self, number: int, norm: float | None, loss: float | None, **fields: Any) -> Step:
        return Step(
            role=self._role,
            number=number,
            gradient_norm=norm,
            loss=loss,
            learning_rate=self._rates.now,
            sound_at=self._sound_at,
            **fields,
        )

    def _read(self, norms: Sequence[Any]) -> tuple[float | None, float | None, list[float] | None]:
        """The norm, the loss and a look that is due, with one sync for all."""
        losses, due = len(self.losses), self._due
        numbers = _weights.to_host([*norms, *self.losses, *(self._measure() if due else ())])
        self.losses.clear()
        self._due, end = False, len(norms) + losses
        # DeepSpeed gives -1 for a norm that is not finite.
        norm = math.hypot(*(math.nan if each < 0 else each for each in numbers[: len(norms)])) if norms else None
        measured = numbers[end:] if due else None
        if not due and norm is not None and not math.isfinite(norm):
            measured = _weights.to_host(self._measure())
        return norm, sum(numbers[len(norms) : end]) if losses else None, measured

    def _parts(self) -> list[Any] | None:
        return _weights.readable(_weights.held_by(self.optimizer()))

    def _measure(self) -> list[Any]:
        """Four flags: ruined, ruined at the start, moved, and not comparable. Then the two sums behind `kept`."""
        parts = self._parts()
        if not parts or self._start is None:
            return []
        sums, (nans, infinities) = self._start
        faults = _weights.faults(parts).to(nans.device)
        # A model may have a constant infinity, as a mask does.
        ruined = (faults[0] > 0) | (faults[1] > infinities)
        same_form = self._sizes == [each.numel() for each in parts]
        moved = self._moved or (same_form and (_weights.checksums(parts).to(sums.device) != sums).any())
        return [ruined, nans > 0, moved, not same_form, *((0.0, 0.0) if self._kept is None else self._kept)]

    def _look(self, occasion: str, measured: Sequence[float], *, urgent: bool = False) -> Emit:
        *flags, along, whole = measured or [False, False, False, True, 0, 0]
        share = along / whole if whole else math.nan
        kept = [round(max(share, 0) * _MILLION), 1] if math.isfinite(share) else [0, 0]
        patience = _PATIENCE if urgent or self._vain_waits < _MOST_WAITS else 0.0
        sums, complete = self._peers.add_up("weights", [*map(int, [*flags, bool(measured)]), *kept], patience)
        ruined, ruined_at_start, moved, unknown, seen, shares, sharing = sums
        self._vain_waits = 0 if complete else self._vain_waits + 1
        self._moved, known = bool(moved), bool(seen) and complete
        weights = Weights(
            role=self._role,
            occasion=occasion,
            finite=False if ruined or flags[0] else known or None,  # this rank may have come too late to be counted
            finite_at_start=not ruined_at_start,
            moved=self._moved if moved or (known and not unknown) else None,
            half_precision=self._half_precision,
            adam=self._adam,
            steps=self._steps,
            skipped=self._skipped,
            skipped_by_scaler=self._skipped_by_scaler,
            full_rate_steps=self._full_rate_steps,
            bad_update=self._bad_update,
            any_gradient=self._any_gradient,
            highest_rate=self._rates.highest,
            base_rate=self._rates.base,
            from_rewards=self._from_rewards,
            kept=shares / sharing / _MILLION if sharing else None,
        )
        return Emit(weights)
