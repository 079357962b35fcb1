"""Watches the optimizer of a hand-written loop, through the hooks that torch calls around every optimizer's step.

The ranks of DDP hold the same gradient, so each decides by itself and none waits for another.
"""

import contextlib
import math
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from rlguard.adapters import _callers
from rlguard.adapters.torch import _optimizers, _weights
from rlguard.adapters.torch._progress import Progress
from rlguard.core.channel import Channel
from rlguard.core.owned import Owned
from rlguard.core.run import Run
from rlguard.rules.repairs import Edits, set_attribute

Contain = Callable[[], contextlib.AbstractContextManager[None]]
_watches: Owned["OptimizerWatch | None"] = Owned()


def watch_of(optimizer: Any) -> "OptimizerWatch | None":
    return _watches.get(_weights.basic(optimizer))


class OptimizerWatch:
    def __init__(
        self, run: Run, place: str, optimizer: Any, model: Any, is_on: Callable[[], bool], contained: Contain
    ) -> None:
        """`contained` gives a block whose errors do not reach the user's loop."""
        from torch.optim import optimizer as hooks

        self._optimizer, self._basic, self._contained = optimizer, _weights.basic(optimizer), contained
        self._is_on = is_on
        self._is_sharded = _is_sharded(optimizer, model)
        self.progress = Progress(run, place, optimizer, model, ranks=None if self._is_sharded else Channel())
        self._is_scaled = self._has_stepped = False
        self._outcome: tuple[float | None, bool] | None = None
        self._set_aside: list[tuple[Any, Any]] = []
        self._handles = []
        if not any(_callers.derives_from(each, "deepspeed") for each in _weights.layers(optimizer)):  # it has a layer
            self._handles.append(hooks.register_optimizer_step_pre_hook(self._before_step))
            self._handles.append(hooks.register_optimizer_step_post_hook(self._after_step))
            _watches.set(self._basic, self)

    def close(self) -> None:
        for handle in self._handles:
            handle.remove()
        _watches.set(self._basic, None)
        self.progress.close()

    @contextlib.contextmanager
    def under_a_scaler(self) -> Iterator[None]:
        self._is_scaled, self._has_stepped = True, False
        try:
            yield
        finally:
            self._is_scaled = False
        if not self._has_stepped and self._is_on():
            self.progress.after_update([math.nan], skips=True, scaled=True)

    def _before_step(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if optimizer is not self._basic or _is_being_traced() or not self._is_on():
            return
        with self._contained():
            if _is_nested(optimizer):
                return
            self._has_stepped, self._outcome, self._set_aside = True, None, []
            self.progress.prepare()
            if any(map(callable, (*args[1:], kwargs.get("closure")))):  # the gradient is yet to be made
                return
            self._outcome = self.progress.before_update(
                self._norms(),
                None if self._is_sharded else self._leave_out,
                has_gradient=not self._is_scaled,
                scaled=self._is_scaled,
                users_code=lambda: _optimizers.users_code(_weights.layers(self._optimizer)),
            )

    def _after_step(self, optimizer: Any, *_: object) -> None:
        if optimizer is not self._basic or _is_being_traced() or not self._is_on():
            return
        with self._contained():
            if _is_nested(optimizer):
                return
            for tensor, gradient in self._set_aside:
                tensor.grad = gradient
            self._set_aside = []
            if self._outcome is None:
                self.progress.after_update(self._norms(), skips=False)
                return
            norm, skipped = self._outcome
            overflowed = self._is_scaled and not math.isfinite(norm or 0.0)
            self.progress.count(norm, skipped=skipped or overflowed, scaled=overflowed)

    def _norms(self) -> list[Any]:
        parts = [_weights.readable(each.grad) for each in _weights.held_by(self._basic) if each.grad is not None]
        if not parts or any(each is None for each in parts):
            return []
        norm = _weights.norm_of(parts)
        # A fused optimizer gets the gradient as it was scaled.
        if (scale := vars(self._basic).get("grad_scale")) is not None:
            norm = norm / scale.to(norm.device).reshape(())
        # A shard's norm is not the model's, and says something only if it is not finite.
        return [] if self._is_sharded and math.isfinite(norm) else [norm]

    def _leave_out(self) -> Edits:
        """An optimizer leaves a tensor alone that has no gradient. The gradients are put back after the step."""
        pairs = [(each, each.grad) for each in _weights.held_by(self._basic) if each.grad is not None]
        return [set_attribute(self, "_set_aside", pairs), *(set_attribute(each, "grad", None) for each, _ in pairs)]


def _is_sharded(optimizer: Any, model: Any) -> bool:
    marks = ("_local_tensor", "_is_flat_param", "_fsdp_flattened")
    tensors = [*_weights.held_by(optimizer), *(model.parameters() if hasattr(model, "parameters") else ())]
    return any(hasattr(each, mark) for each in tensors for mark in marks)


def _is_being_traced() -> bool:
    """A read from the GPU would break a compiled or a captured step."""
    import torch

    is_compiling = getattr(torch.compiler, "is_compiling", bool)
    return bool(is_compiling() or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()))


def _is_nested(optimizer: Any) -> bool:
    """torch calls the hooks again if a subclass's step calls that of its parent."""
    if sum("step" in vars(cls) for cls in type(optimizer).__mro__) <= 2:  # the base class's, and one more
        return False
    frame: FrameType | None = sys._getframe()
    steps = 0
    while frame is not None:
        if frame.f_code.co_name == "wrapper" and frame.f_globals.get("__name__") == "torch.optim.optimizer":
            steps += frame.f_locals.get("self") is optimizer
        frame = frame.f_back
    return steps > 1
