"""Gives the Steps and the Weights of every transformers.Trainer. Under DeepSpeed, that layer sees the steps."""

import functools
import math
import weakref
from typing import Any

from rlguard.adapters.torch import _optimizers, _weights
from rlguard.adapters.torch._progress import Progress
from rlguard.adapters.transformers import _origin, _trainer
from rlguard.adapters.transformers._trainer import in_accelerate
from rlguard.core.run import Run
from rlguard.events import Step, Weights
from rlguard.patch import releases
from rlguard.patch.guard import NOT_OURS, RUN, Call, HookBody, guard

_CLIPPING = ("_clip_grad_norm", "_get_grad_norm")


class _Training:
    """What the hooks inside one call of train() share."""

    def __init__(self, trainer: Any, run: Run) -> None:
        self.trainer, self._run = trainer, run
        self.progress: Progress | None = None
        self.clipped: Any = None
        """The norm that clipping has returned in this step."""
        self._plain_optimizer: Any = None
        """It is set while nothing but the trainer's own clipping comes between the backward pass and this optimizer."""

    def follow_the_optimizer(self) -> Progress | None:
        """A callback may put another optimizer in its place at any time."""
        trainer = self.trainer
        if trainer.optimizer is not None and not (self.progress and self.progress.optimizer() is trainer.optimizer):
            self._run.name_after(trainer)
            package = "trl" if _origin.is_trl(trainer) else "transformers"
            weakly = weakref.proxy(trainer)
            self.progress = Progress(
                self._run,
                f"{releases.label(package)}, {type(trainer).__name__}.train",
                trainer.optimizer,
                trainer.model,
                from_rewards=_trainer.learns_from_rewards(trainer),
                step_of=lambda: weakly.state.global_step + 1,
            )
        return self.progress

    def note_loss(self, accelerator: Any, loss: Any) -> bool:
        if self.progress and accelerator is self.trainer.accelerator and getattr(loss, "ndim", None) == 0:
            self.progress.losses.append(loss.detach())
        return True

    def is_an_ordinary_step(self, optimizer: Any) -> bool:
        """Take the step on the quick path, if it can be. The full one would slow a small model."""
        is_plain = optimizer is self._plain_optimizer and self.clipped is not None
        if is_plain and self.progress and self.progress.take_if_sound(self.clipped):
            self.clipped = None
            return True
        return False

    def norm(self, scaled: bool) -> Any:
        """Return one that all ranks share, or None. It is taken afresh if the user's code may have changed it."""
        trainer, clipped, self.clipped = self.trainer, self.clipped, None
        # Otherwise it was the user who clipped, and perhaps only a part.
        from_trainer = clipped is not None and (trainer.args.max_grad_norm or hasattr(trainer, "_get_grad_norm"))
        own_code = _origin.own_callback(trainer, "on_pre_optimizer_step") or _origin.users_code(trainer, *_CLIPPING)
        self._plain_optimizer = trainer.optimizer if from_trainer and not own_code and not scaled else None
        if (own_code or not from_trainer) and not trainer.is_fsdp_enabled:
            norm = _weights.gradient_norm(_weights.held_by(trainer.optimizer))
            if norm is not None:
                return norm
        return clipped if from_trainer else None


def _training(outer: Call | None) -> _Training:
    assert outer
    training: _Training = outer.notes["training"]
    return training


@guard(_trainer.TRAIN, subclasses=True)
def train(call: Call) -> HookBody:
    """Remember the trainer, so that the hooks inside train() can tell its optimizer from any other."""
    trainer = call.instance
    if trainer.args.device.type == "xla":  # there a read would cut the graph in two
        yield NOT_OURS
    call.notes["training"] = _Training(trainer, call.run_of(trainer))
    yield RUN


@train.also(_trainer.BEGINS, inner=True)
def begins(call: Call) -> HookBody:
    yield RUN
    if (training := _training(call.outer)).trainer.callback_handler is call.instance:
        training.progress = None  # auto_find_batch_size starts again
        training.follow_the_optimizer()


@train.also(
    in_accelerate("accelerator:Accelerator.backward"),
    reads=["loss"],
    inner=True,
    fast_path=lambda args, outer: outer.notes["training"].note_loss(args[0], args[1]),
)
def backward(call: Call) -> None:
    _training(call.outer).note_loss(call.instance, call["loss"])


@train.also(
    in_accelerate("accelerator:Accelerator.clip_grad_norm_"),
    inner=True,
    fast_path=lambda args, outer: (
        args[0] is not outer.instance.accelerator or functools.partial(setattr, outer.notes["training"], "clipped")
    ),
)
def clipping(call: Call) -> HookBody:
    yield RUN
    if (training := _training(call.outer)).trainer.accelerator is call.instance:
        training.clipped = call.result


@train.also(
    in_accelerate("optimizer:AcceleratedOptimizer.step"),
    emits=[Step, Weights],
    inner=True,
    fast_path=lambda args, outer: outer.notes["training"].is_an_ordinary_step(args[0]),
)
def update(call: Call) -> HookBody:
    """The trainer drops the gradient afterwards, so to skip a step is to leave this call out."""
    optimizer, training = call.instance, _training(call.outer)
    progress = training.follow_the_optimizer()
    if not progress or training.trainer.optimizer is not optimizer or not optimizer.gradient_state.sync_gradients:
        return
    scaled = optimizer.scaler is not None and optimizer.scaler.is_enabled()
    norm = training.norm(scaled)
    progress.prepare()
    norm, skipped = progress.before_update(
        [] if norm is None else [norm],
        lambda: call.with_result(None),
        has_gradient=not scaled,
        scaled=scaled,
        users_code=lambda: _optimizers.users_code(_weights.layers(optimizer)[1:]),
    )
    yield RUN
    overflowed = scaled and (optimizer.step_was_skipped or not math.isfinite(norm or 0.0))
    progress.count(norm, skipped=skipped or overflowed, scaled=scaled)


@train.also("transformers.trainer_callback:CallbackHandler.on_train_end", emits=[Weights], inner=True)
def ends(call: Call) -> None:
    training = _training(call.outer)
    if training.trainer.callback_handler is call.instance and (progress := training.follow_the_optimizer()):
        progress.look("end")
