"""Gives the Steps and the Weights of every transformers.Trainer. Under DeepSpeed, that layer sees the steps."""

import math
from collections import deque
from typing import Any

from rlguard.adapters.torch import _optimizers, _weights
from rlguard.adapters.torch._progress import Progress
from rlguard.adapters.transformers import _origin, _tools, _trainer
from rlguard.adapters.transformers._trainer import in_accelerate
from rlguard.core.run import Run
from rlguard.events import Step, Weights
from rlguard.patch.guard import NOT_OURS, RUN, Call, HookBody, guard

_CLIPPING = ("_clip_grad_norm", "_get_grad_norm")


class _Training:
    """What the hooks inside one call of train() share."""

    def __init__(self, trainer: Any, run: Run) -> None:
        self.trainer, self._run = trainer, run
        self.accelerator: Any = None
        self.progress: Progress | None = None
        self.clipped: deque[Any] = deque(maxlen=1)
        """It holds the norm that clipping has returned in this step."""
        self.plain_optimizer: Any = None
        """It is set while nothing but the trainer's own clipping comes between the backward pass and this optimizer."""

    def follow_the_optimizer(self) -> Progress | None:
        """A callback may put another optimizer in its place at any time."""
        trainer = self.trainer
        if trainer.optimizer is not None and not (self.progress and self.progress.optimizer() is trainer.optimizer):
            self.accelerator = trainer.accelerator
            self._run.name_after(trainer)
            state = trainer.state  # it does not keep the trainer alive
            self.progress = Progress(
                self._run,
                _trainer.place(trainer),
                trainer.optimizer,
                trainer.model,
                from_rewards=_trainer.learns_from_rewards(trainer),
                step_of=lambda: state.global_step + 1,
            )
        return self.progress

    def norm(self, scaled: bool) -> Any:
        """Return one that all ranks share, or None. It is taken afresh if the user's code may have changed it."""
        trainer, clipped = self.trainer, self.clipped.pop() if self.clipped else None
        # Otherwise it was the user who clipped, and perhaps only a part.
        from_trainer = clipped is not None and (trainer.args.max_grad_norm or hasattr(trainer, "_get_grad_norm"))
        own_code = _origin.own_callback(trainer, "on_pre_optimizer_step") or _origin.users_code(trainer, *_CLIPPING)
        self.plain_optimizer = trainer.optimizer if from_trainer and not own_code and not scaled else None
        if (own_code or not from_trainer) and not trainer.is_fsdp_enabled:
            norm = _weights.gradient_norm(_weights.held_by(trainer.optimizer))
            if norm is not None:
                return norm
        return clipped if from_trainer else None

    def has_dropped_the_gradient(self) -> bool:
        """Return whether a tool has skipped the step. ms-swift does that without a word if the norm is NaN."""
        is_a_tools = _tools.of(self.trainer).name and self.plain_optimizer is not None
        return bool(is_a_tools) and all(each.grad is None for each in _weights.held_by(self.trainer.optimizer))


def _training(outer: Call | None) -> _Training:
    assert outer
    training: _Training = outer.notes["training"]
    return training


def _note_loss(args: tuple[Any, ...], outer: Any) -> bool:
    training, loss = outer.notes["training"], args[1]
    if args[0] is training.accelerator and training.progress and getattr(loss, "ndim", None) == 0:
        training.progress.losses.append(loss.detach())
    return True


def _is_an_ordinary_step(args: tuple[Any, ...], outer: Any) -> bool:
    """Take the step on the quick path, if it can be. The full one would slow a small model."""
    training = outer.notes["training"]
    clipped = training.clipped
    if args[0] is training.plain_optimizer and clipped and training.progress.take_if_sound(clipped[0]):
        clipped.clear()
        return True
    return False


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
    fast_path=_note_loss,
)
def backward(call: Call) -> None:
    _note_loss((call.instance, call["loss"]), call.outer)


@train.also(
    in_accelerate("accelerator:Accelerator.clip_grad_norm_"),
    inner=True,
    fast_path=lambda args, outer: args[0] is not (own := outer.notes["training"]).accelerator or own.clipped.append,
)
def clipping(call: Call) -> HookBody:
    yield RUN
    if (training := _training(call.outer)).trainer.accelerator is call.instance:
        training.clipped.append(call.result)


@train.also(
    in_accelerate("optimizer:AcceleratedOptimizer.step"),
    emits=[Step, Weights],
    inner=True,
    fast_path=_is_an_ordinary_step,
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
    if norm is not None and training.has_dropped_the_gradient() and not math.isfinite(norm):
        progress.after_update([norm], skips=True)
        return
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
