"""The Steps and the Weights of every trainer of TRL's."""

import functools
import math
from typing import Any

from rlguard.events import Step, Weights
from rlguard.frameworks import _callers, _deepspeed, _gap, _weights
from rlguard.frameworks._progress import Progress
from rlguard.frameworks.trl import _origin
from rlguard.frameworks.trl._targets import in_transformers
from rlguard.runtime.call import Call
from rlguard.runtime.guard import NOT_OURS, RUN, Emit, Steps, guard, instance
from rlguard.runtime.targets import Target

_GAP = "sampling/sampling_logp_difference/mean"
_EMITS: dict[str, Any] = {"emits": [Step, Weights], "supplies": ["gradient_norm", "absolute_gap", "kept"]}
_OPTIMIZERS = ("torch", "transformers", "bitsandbytes", "torchao", "apex", "schedulefree", "galore_torch", "optimi")


def _in_accelerate(path: str) -> Target:
    return Target(f"accelerate.{path}", "0.19", framework="trl")


@guard(in_transformers("trainer:Trainer.train"), subclasses=True, run_of=instance)
def training(call: Call) -> Steps:
    """As the outer call, it shows whose optimizer the others see."""
    if not _origin.is_trl(call.instance):
        yield NOT_OURS
    if call.instance.args.device.type != "xla":  # there a read would cut the graph in two
        call.notes["trainer"] = call.instance
    yield RUN


@training.also(in_transformers("trainer_callback:CallbackHandler.on_train_begin"), inner=True)
def begins(call: Call) -> Steps:
    yield RUN
    if call.outer:
        call.outer.notes.pop("progress", None)  # auto_find_batch_size starts again
        _progress(call)


def _note_loss(loss: Any, outer: Call | None) -> bool:
    if outer and (progress := outer.notes.get("progress")) and getattr(loss, "ndim", None) == 0:
        progress.losses.append(loss.detach())
    return True


@training.also(
    _in_accelerate("accelerator:Accelerator.backward"),
    reads=["loss"],
    inner=True,
    only_if_it_raises=lambda args, outer: _note_loss(args[1], outer),  # that is all, and it comes for each micro-batch
)
def backward(call: Call) -> Steps:
    _note_loss(call["loss"], call.outer)
    yield None


@training.also(
    _in_accelerate("accelerator:Accelerator.clip_grad_norm_"),
    inner=True,
    only_if_it_raises=lambda _, outer: functools.partial(outer.notes.__setitem__, "norm"),
)
def clipping(call: Call) -> Steps:
    yield RUN
    if call.outer:
        call.outer.notes["norm"] = call.result


def _passes(optimizer: Any, notes: dict[str, Any]) -> bool:
    if notes.get("plain") is optimizer and "norm" in notes and notes["progress"].passes(notes["norm"]):
        del notes["norm"]
        return True
    return False


@training.also(
    _in_accelerate("optimizer:AcceleratedOptimizer.step"),
    inner=True,
    only_if_it_raises=lambda args, outer: _passes(args[0], outer.notes),
    **_EMITS,
)
def update(call: Call) -> Steps:
    """The trainer drops the gradient afterwards, so to skip a step is to leave this call out."""
    optimizer: Any = call.instance
    notes = call.outer.notes if call.outer else {}
    progress = _progress(call)
    if not progress or progress.optimizer() is not call.instance or not optimizer.gradient_state.sync_gradients:
        return
    assert call.outer
    trainer, scaled = call.outer.instance, optimizer.scaler is not None and optimizer.scaler.is_enabled()
    if gap := _gap_of(trainer):
        yield gap
    norm, unseen = _norm(trainer, notes)
    progress.prepare()
    norm, skipped = yield from progress.before_update(
        [] if norm is None else [norm],
        lambda: call.with_result(None),
        step=trainer.state.global_step + 1,
        scaled=scaled,
        users_code=lambda: unseen or _own_optimizer(optimizer),
    )
    yield RUN
    overflowed = scaled and (optimizer.step_was_skipped or not math.isfinite(norm or 0.0))
    progress.count(norm, skipped=skipped or overflowed, scaled=scaled)


@training.also(in_transformers("trainer:Trainer._save_checkpoint"), inner=True, subclasses=True, emits=[Weights])
def checkpoint(call: Call) -> Steps:
    if progress := _progress(call):
        yield progress.look("save")


@training.also(in_transformers("trainer_callback:CallbackHandler.on_train_end"), inner=True, emits=[Weights])
def ends(call: Call) -> Steps:
    if progress := _progress(call):
        yield progress.look("end")


@training.also(*_deepspeed.STEP("trl"), run_of=lambda call: call.outer and call.outer.instance, **_EMITS)
def engine_step(call: Call) -> Steps:
    progress = _progress(call)
    if not progress or not call.outer or call.outer.instance.model_wrapped is not call.instance:
        yield NOT_OURS
        return
    trainer = call.outer.instance
    yield _gap_of(trainer)
    yield from _deepspeed.at_step(call, progress, step=trainer.state.global_step + 1)


@training.also(*_deepspeed.NORMS("trl"), inner=True)
def zero_norms(call: Call) -> Steps:
    yield from _deepspeed.at_norms(call)


@training.also(*_deepspeed.UPDATES("trl"), inner=True, **_EMITS)
def zero_update(call: Call) -> Steps:
    yield from _deepspeed.at_update(call)


def _progress(call: Call) -> Progress | None:
    notes = call.outer.notes if call.outer else {}
    trainer, progress = notes.get("trainer"), notes.get("progress")
    if trainer is None or trainer.optimizer is None:
        return None
    if progress is None or progress.optimizer() is not trainer.optimizer:
        online = any(hasattr(trainer, name) for name in ("reward_funcs", "reward_model"))
        progress = notes["progress"] = Progress(trainer.optimizer, call.peers, from_rewards=online)
    return progress


def _norm(trainer: Any, notes: dict[str, Any]) -> tuple[Any, str]:
    """One that all ranks share, or None. With it comes the user's code that may have changed the gradient since."""
    clipped, callback = notes.pop("norm", None), _origin.own_callback(trainer, "on_pre_optimizer_step")
    # Otherwise it was the user who clipped, and perhaps only a part.
    from_trainer = clipped is not None and (trainer.args.max_grad_norm or hasattr(trainer, "_get_grad_norm"))
    plain = from_trainer and not callback and not getattr(trainer, "use_vllm", False)
    notes["plain"] = trainer.optimizer if plain else None
    if (callback or not from_trainer) and not trainer.is_fsdp_enabled:
        norm = _weights.gradient_norm(_weights.held_by(trainer.optimizer))
        if norm is not None:
            return norm, ""
    return clipped if from_trainer else None, callback


def _own_optimizer(optimizer: Any) -> str:
    basic = _weights.basic(optimizer)
    known = _callers.defined_in(type(basic).step, *_OPTIMIZERS) and not basic._optimizer_step_pre_hooks
    return "" if known else "optimizer"


def _gap_of(trainer: Any) -> Emit | None:
    """TRL has gathered it for its metrics."""
    attributes = vars(trainer)
    gaps = attributes.get("use_vllm") and "_metrics" in attributes and trainer._metrics["train"].get(_GAP)
    if not gaps:
        return None
    plain = _gap.is_plain(trainer.args) and not trainer.args.generation_kwargs
    return Emit(Step(step=trainer.state.global_step + 1, absolute_gap=gaps[-1], plain_sampling=plain))
