"""Follows one optimizer through a run, and turns that into Step and Weights events.

Every rank makes the same calls, and what decides on a look is the same on all of them.
"""

import math
import sys
import time
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from rlguard.adapters.torch import _weights
from rlguard.adapters.torch._rates import Rates
from rlguard.adapters.torch._tensors import Look, Tensors
from rlguard.core import checks, own_rules, settings
from rlguard.core.channel import Channel
from rlguard.core.owned import Owned
from rlguard.core.run import NO_REMEDIES, Remedies, Run
from rlguard.events import Gradient, Step, Weights
from rlguard.rules import curves
from rlguard.rules.learning import frozen_weights, lost_update
from rlguard.rules.repairs import Plan, Remedy

_EARLY_LOOKS = (1, 2, 4, 8, 16, 32, 64)
_LOOK_EVERY = 100
_PATIENCE = 30.0
"""Seconds for which a rank waits for the others' findings. They have just taken a step together."""
_MOST_WAITS = 3
"""In vain and in a row. A rank may be late once, but one whose guard has failed never answers."""
_MEASURES = (curves.LOSS, curves.GRADIENT, curves.RATE)
_MILLION = 10**6


_followed: Owned["Progress | None"] = Owned()


def following(optimizer: Any) -> "Progress | None":
    """Return what follows this optimizer, or any wrapper around it."""
    return _followed.get(optimizer)


class Progress:
    def __init__(
        self,
        run: Run,
        place: str,
        optimizer: Any,
        model: Any = None,
        *,
        role: str = "model",
        from_rewards: bool = False,
        step_of: Callable[[], int | None] | None = None,
        ranks: Channel | None = None,
    ) -> None:
        """`step_of` gives the trainer's number for the step. `ranks` hold the rest of the model, if not the run's."""
        self.from_rewards = from_rewards
        self.optimizer = weakref.ref(optimizer)
        self.losses: deque[Any] = deque(maxlen=4096)
        """Those of this step's micro-batches, as the parts of a sum."""
        self.changed_buffers: Sequence[str] = ()
        """As of the latest look."""
        self._unchanged: tuple[int, Sequence[str]] = 0, ()
        self.on_step: Callable[[], None] | None = None
        self._pieces = [
            weakref.ref(each) for each in (model if isinstance(model, list) else [model]) if each is not None
        ]
        self._run, self._place, self._role, self._step_of = run, place, role, step_of
        self._ranks = ranks or run.channel
        self._basic, self._rates = weakref.ref(_weights.basic(optimizer)), Rates()
        self._steps = self._skipped = self._skipped_by_scaler = self._full_rate_steps = 0
        self._any_gradient: bool | None = None
        self._bad_update = self._due = self._moved = False
        self._is_routine_under: tuple[object, int] | None = None
        """Under these settings and rules, a further sound step has nothing to show, and is only counted."""
        self._sound_at = 0.0
        self._plain_tensor = sys.modules["torch"].Tensor
        self._vain_waits = 0
        self._sample: _weights.Sample | None = None
        self._kept: Any = None
        trained = (_weights.readable(each) for each in _weights.held_by(optimizer) if each.requires_grad)
        self._half_precision = _weights.half_precision([each for each in trained if each is not None])
        self._adam = _weights.is_adam(optimizer)
        self._is_measuring = bool(self._half_precision) and self._adam
        self._tensors = Tensors(optimizer, self._model())
        for layer in _weights.layers(optimizer):
            _followed.set(layer, self)

    def close(self) -> None:
        for layer in _weights.layers(self.optimizer()):
            _followed.set(layer, None)

    def unchanged(self) -> Sequence[str]:
        """Return the tensors that are known to have their first values still."""
        return self._unchanged[1] if self._unchanged[0] == self._steps else ()

    def take_if_sound(self, norm: Any) -> bool:
        """Judge and count a step just before its update, in one quick call. Return False if it needs the full path."""
        if self._due or self._is_measuring or norm is None:
            return False
        losses = self.losses
        if type(norm) is self._plain_tensor and norm.is_cpu and len(losses) == 1:  # each call costs a small model
            norm, loss = norm.tolist(), losses[0].tolist()
        else:
            norm, *parts = _weights.to_host((norm, *losses))
            loss = sum(parts) if parts else None
        if not 0 < norm < math.inf:
            return False
        losses.clear()
        is_sound = loss is None or math.isfinite(loss)
        if is_sound and self._is_routine_under == (settings.active, own_rules.edition):
            optimizer: Any = self._basic()
            self._sound_at, rate = time.time(), optimizer.param_groups[self._rates.group]["lr"]
            self._run.own_past.add_quickly((self._run.position.step, _MEASURES, (loss, norm, rate)))
            self._steps += 1
            self._full_rate_steps += 1
            self._due = self._steps in _EARLY_LOOKS or self._steps % _LOOK_EVERY == 0
            return True
        self._rates.note(self._basic())
        self._emit_step(self._steps + 1, norm, loss, {"skipped": False})
        self.count(norm, skipped=False)
        is_warm = self._rates.is_full and self._full_rate_steps > max(lost_update.STEPS, frozen_weights.PATIENCE)
        if is_sound and is_warm and self._moved and self._rates.now is not None and not checks.want_every_step():
            self._is_routine_under = settings.active, own_rules.edition
        return True

    def prepare(self) -> None:
        """Call this just before the optimizer's update."""
        self._rates.note(self._basic())
        self._sample = _weights.Sample(self.optimizer()) if self._is_measuring and self._rates.is_full else None

    def before_update(
        self, norms: Sequence[Any], skip: Plan | None, *, has_gradient: bool = False, **fields: Any
    ) -> tuple[float | None, bool]:
        """Judge the step from the norms of the gradient's parts. Return the norm, and whether rlguard skips the update.

        With `has_gradient`, the optimizer's tensors hold the gradient that the update is about to get.
        """
        norm, loss = self._read(norms)
        if norm == 0 and has_gradient and not self._finds_a_gradient():
            norm = None  # the update has been made in the backward pass
        bad = norm is not None and not math.isfinite(norm)
        self._look_if_due(norm, loss)
        gradient = self._gradient() if bad and has_gradient else None
        remedies: Remedies = {Remedy.SKIP: lambda _: skip()} if skip and not self._vain_waits else NO_REMEDIES
        fields.update(gradient=gradient, skipped=False, can_skip=bool(remedies))
        skipped = self._emit_step(self._steps + 1, norm, loss, fields, remedies)
        return None if gradient == "sound" else norm, skipped

    def count(self, norm: float | None, *, skipped: bool, scaled: bool = False) -> None:
        """Call this just after the update, or in its place."""
        sample, self._sample = self._sample, None
        self._steps += 1
        if self.on_step:
            self.on_step()
        self._due = self._steps in _EARLY_LOOKS or self._steps % _LOOK_EVERY == 0
        if skipped:
            self._run.mark_a_skip(self._steps)
            self._skipped += 1
            self._skipped_by_scaler += scaled
            return
        if norm is not None:
            self._any_gradient = self._any_gradient or norm != 0
            self._bad_update |= not math.isfinite(norm)
        if self._rates.is_full:
            self._full_rate_steps += 1
            self._is_measuring &= self._full_rate_steps < lost_update.STEPS
            self._due |= self._full_rate_steps in (lost_update.STEPS, frozen_weights.PATIENCE)
        if sample and (kept := sample.compare()) is not None:
            self._kept = kept if self._kept is None else self._kept + kept.to(self._kept.device)

    def after_update(
        self, norms: Sequence[Any], *, skips: bool | None, scaled: bool = False, silent: bool = False, **fields: Any
    ) -> None:
        """Judge a step that has been taken. The framework `skips` a gradient that is not finite, or None if unknown.

        With `silent`, another process gives the Step.
        """
        norm, loss = self._read(norms)
        bad = norm is not None and not math.isfinite(norm)
        self.count(norm, skipped=bad and skips is not False, scaled=scaled)
        if self._look_if_due(norm, loss) is False and bad:
            skips = None  # DeepSpeed without ZeRO counts such a step as skipped, and applies it
        if not silent:
            self._emit_step(self._steps, norm, loss, fields | {"skipped": skips and bad, "scaled": scaled})

    def look(self, occasion: str, *, urgent: bool = False) -> bool | None:
        """Look at the weights together with the other ranks. Return whether they are finite, if that is known."""
        own = self._tensors.look(self.optimizer(), self._model())
        self.changed_buffers, self._unchanged = own.changed_buffers, (self._steps, own.unchanged)
        along, whole = (0.0, 0.0) if self._kept is None else self._kept.tolist()
        share = along / whole if whole else math.nan
        kept = [round(max(share, 0) * _MILLION), 1] if math.isfinite(share) else [0, 0]
        flags = [own.ruined is not None, own.trained_is_ruined, self._tensors.ruined_at_start, own.moved]
        counts = [own.trained, own.compared, own.unreadable]
        sums, complete = self._add_up("weights", [*flags, *counts, *kept], urgent)
        ruined, trained_is_ruined, ruined_at_start, moved, trained, compared, unreadable, shares, sharing = sums
        self._moved |= bool(moved)
        known = complete and trained > 0 and not unreadable
        if complete and not known and (unreadable or self._any_gradient is not None):
            reason = "its weights cannot be read where they lie, so they are not checked"
            self._run.coverage.cannot_watch(type(self._basic()), reason, "steps")
        finite = False if ruined or flags[0] else known or None  # this rank may have come too late to be counted
        self._emit_weights(
            occasion,
            own,
            finite=finite,
            trained_are_finite=not (trained_is_ruined or own.trained_is_ruined),
            finite_at_start=not ruined_at_start,
            moved=self._moved if self._moved or (known and compared == trained) else None,
            kept=shares / sharing / _MILLION if sharing else None,
        )
        return finite

    def look_alone(self, occasion: str, model: Any = None) -> None:
        """Look in a call that other ranks may not make. A sound part of the model alone gives no event."""
        own = self._tensors.look(self.optimizer(), self._model() if model is None else model)
        self.changed_buffers, self._unchanged = own.changed_buffers, (self._steps, own.unchanged)
        if own.ruined is not None:
            at_start = not self._tensors.ruined_at_start
            self._emit_weights(
                occasion, own, finite=False, trained_are_finite=not own.trained_is_ruined, finite_at_start=at_start
            )

    def _look_if_due(self, norm: float | None, loss: float | None) -> bool | None:
        bad, due, self._due = norm is not None and not math.isfinite(norm), self._due, False
        if due or bad:
            return self.look("step", urgent=bad)
        if norm is None and not math.isfinite(loss or 0.0):  # with no gradient to judge, that is the only sign
            self.look_alone("step")
        return None

    def _model(self) -> list[Any]:
        return [each() for each in self._pieces]

    def _finds_a_gradient(self) -> bool:
        in_model = (tensor for piece in self._model() if piece is not None for tensor in piece.parameters())
        return any(each.grad is not None for each in (*_weights.held_by(self.optimizer()), *in_model))

    def _gradient(self) -> Gradient | None:
        """The user's code, or clipping itself, may have changed it since its norm was taken."""
        faults = _weights.gradient_faults(_weights.held_by(self.optimizer()))
        (unreadable, not_finite, huge), complete = self._add_up("gradient", faults, urgent=not self._vain_waits)
        if not_finite:
            return "not finite"
        return None if unreadable or not complete else "huge" if huge else "sound"

    def _add_up(self, about: str, numbers: Sequence[int], urgent: bool) -> tuple[list[int], bool]:
        patience = _PATIENCE if urgent or self._vain_waits < _MOST_WAITS else 0.0
        sums, complete = self._ranks.add_up(about, list(map(int, numbers)), patience)
        self._vain_waits = 0 if complete else self._vain_waits + 1
        return sums, complete

    def _read(self, norms: Sequence[Any]) -> tuple[float | None, float | None]:
        """Fetch the norm and the loss with one sync."""
        numbers = _weights.to_host([*norms, *self.losses])
        self.losses.clear()
        sizes, losses = numbers[: len(norms)], numbers[len(norms) :]
        # DeepSpeed gives -1 for a norm that is not finite.
        norm = math.hypot(*(math.nan if each < 0 else each for each in sizes)) if sizes else None
        return norm, sum(losses) if losses else None

    def _emit_step(
        self,
        number: int,
        norm: float | None,
        loss: float | None,
        more: dict[str, Any],
        remedies: Remedies = NO_REMEDIES,
    ) -> bool:
        run, self._is_routine_under = self._run, None
        if self._step_of:
            run.step = self._step_of()
        fields = {"step": run.step, "role": self._role, "number": number, "gradient_norm": norm, "loss": loss}
        fields.update(learning_rate=self._rates.now, sound_at=self._sound_at)
        return run.emit(Step(**run.latest_gap | more | fields), self._place, remedies)

    def _emit_weights(self, occasion: str, own: Look, **fields: Any) -> None:
        weights = Weights(
            trainer=self._run.name,
            role=self._role,
            occasion=occasion,
            ruined=own.ruined or "",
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
            from_rewards=self.from_rewards,
            **fields,
        )
        self._run.emit(weights, self._place)
