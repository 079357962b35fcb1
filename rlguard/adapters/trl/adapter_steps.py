"""The Steps and the Weights of every trainer of TRL's."""

import functools
import math
from typing import Any

from rlguard.adapters.deepspeed import _deepspeed
from rlguard.adapters.torch import _gap, _optimizers, _weights
from rlguard.adapters.torch._progress import Progress
from rlguard.adapters.trl import _origin
from rlguard.adapters.trl._targets import in_transformers
from rlguard.events import Step, Weights
from rlguard.patch.call import Call
from rlguard.patch.guard import NOT_OURS, RUN, Emit, HookBody, guard, instance
from rlguard.patch.targets import Target

_GAP = "sampling/sampling_logp_difference/mean"
_EMITS: dict[str, Any] = {"emits": [Step, Weights], "supplies": ["gradient_norm", "absolute_gap", "kept"]}
_CLIPPING = ("_clip_grad_norm", "_get_grad_norm")


def _in_accelerate(path: str) -> Target:
    return Target(f"accelerate.{path}", "0.19", framework="trl")


@guard(in_transformers("trainer:Trainer.train"), subclasses=True, run_of=instance)
def training(call: Call) -> HookBody:
    """Remember the trainer, so that the hooks inside train() can tell its optimizer from any other."""
    if not _origin.is_trl(call.instance):
        yield NOT_OURS
    if call.instance.args.device.type != "xla":  # there a read would cut the graph in two
        call.notes["trainer"] = call.instance
    yield RUN


@training.also(in_transformers("trainer_callback:CallbackHandler.on_train_begin"), inner=True)
def begins(call: Call) -> HookBody:
    yield RUN
    if call.outer and _is_the_trainers(call, "callback_handler"):
        call.outer.notes.pop("progress", None)  # auto_find_batch_size starts again
        _progress(call)


def _note_loss(accelerator: Any, loss: Any, outer: Any) -> bool:
    progress = outer.notes.get("progress")
    if progress and accelerator is outer.instance.accelerator and getattr(loss, "ndim", None) == 0:
        progress.losses.append(loss.detach())
    return True


@training.also(
    _in_accelerate("accelerator:Accelerator.backward"),
    reads=["loss"],
    inner=True,
    fast_path=lambda args, outer: _note_loss(args[0], args[1], outer),  # that is all, for each micro-batch
)
def backward(call: Call) -> HookBody:
    _note_loss(call.instance, call["loss"], call.outer)
    yield None


@training.also(
    _in_accelerate("accelerator:Accelerator.clip_grad_norm_"),
    inner=True,
    fast_path=lambda args, outer: (
        args[0] is not outer.instance.accelerator or functools.partial(outer.notes.__setitem__, "norm")
    ),
)
def clipping(call: Call) -> HookBody:
    yield RUN
    if call.outer and _is_the_trainers(call, "accelerator"):
        call.outer.notes["norm"] = call.result


def _passes(optimizer: Any, notes: dict[str, Any]) -> bool:
    if notes.get("plain") is optimizer and "norm" in notes and notes["progress"].passes(notes["norm"]):
        del notes["norm"]
        return True
    return False


@training.also(
    _in_accelerate("optimizer:AcceleratedOptimizer.step"),
    inner=True,
    fast_path=lambda args, outer: _passes(args[0], outer.notes),
    **_EMITS,
)
def update(call: Call) -> HookBody:
    """The trainer drops the gradient afterwards, so to skip a step is to leave this call out."""
    optimizer: Any = call.instance
    notes = call.outer.notes if call.outer else {}
    progress = _progress(call)
    if not progress or progress.optimizer() is not call.instance or not optimizer.gradient_state.sync_gradients:
        return
    assert call.outer
    trainer, scaled = call.outer.instance, optimizer.scaler is not None and optimizer.scaler.is_enabled()
    yield _gap_of(call, trainer)
    norm = _norm(trainer, notes)
    progress.prepare()
    norm, skipped = yield from progress.before_update(
        [] if norm is None else [norm],
        lambda: call.with_result(None),
        has_gradient=not scaled,
        step=trainer.state.global_step + 1,
        scaled=scaled,
        users_code=lambda: _optimizers.users_code(optimizer),
    )
    yield RUN
    overflowed = scaled and (optimizer.step_was_skipped or not math.isfinite(norm or 0.0))
    progress.count(norm, skipped=skipped or overflowed, scaled=scaled)


@training.also(in_transformers("trainer:Trainer._save_checkpoint"), inner=True, subclasses=True, emits=[Weights])
def checkpoint(call: Call) -> HookBody:
    """Every rank comes here, before the old checkpoints are removed."""
    if call.outer and call.outer.instance is call.instance and (progress := _progress(call)):
        yield from progress.look("save")
        yield from _while_saving(call, call.instance)


@training.also(in_transformers("trainer:Trainer.save_model"), subclasses=True, emits=[Weights], run_of=instance)
def own_save(call: Call) -> HookBody:
    """The user may call it at any time, also after train() has stopped, and on one rank only."""
    if "progress" not in call.memory(call.instance):
        yield NOT_OURS
    yield from _before_own_save(call, call.instance)


@training.also(
    in_transformers("modeling_utils:PreTrainedModel.save_pretrained"),
    Target("peft.peft_model:PeftModel.save_pretrained", None, "trl"),
    _in_accelerate("accelerator:Accelerator.save_model"),
    _in_accelerate("accelerator:Accelerator.save_state"),
    inner=True,
    emits=[Weights],
)
def save_in_a_callback(call: Call) -> HookBody:
    if call.outer is None or "progress" not in call.outer.notes:
        return
    trainer = call.outer.instance
    if any(each is call.instance for each in (trainer.accelerator, *trainer.model.modules())):
        yield from _before_own_save(call, trainer)


@training.also(in_transformers("trainer_callback:CallbackHandler.on_train_end"), inner=True, emits=[Weights])
def ends(call: Call) -> HookBody:
    if _is_the_trainers(call, "callback_handler") and (progress := _progress(call)):
        yield from progress.look("end")


@training.also(*_deepspeed.STEP("trl"), run_of=lambda call: call.outer and call.outer.instance, **_EMITS)
def engine_step(call: Call) -> HookBody:
    progress = _progress(call)
    if not progress or not call.outer or call.outer.instance.model_wrapped is not call.instance:
        yield NOT_OURS
        return
    trainer = call.outer.instance
    yield _gap_of(call, trainer)
    yield from _deepspeed.at_step(call, progress, step=trainer.state.global_step + 1)


@training.also(*_deepspeed.NORMS("trl"), inner=True)
def zero_norms(call: Call) -> HookBody:
    yield from _deepspeed.at_norms(call)


@training.also(*_deepspeed.UPDATES("trl"), inner=True, **_EMITS)
def zero_update(call: Call) -> HookBody:
    yield from _deepspeed.at_update(call)


def _is_the_trainers(call: Call, attribute: str) -> bool:
    """A callback may run a loop of its own."""
    return call.outer is not None and getattr(call.outer.instance, attribute) is call.instance


def _before_own_save(call: Call, trainer: Any) -> HookBody:
    memory = call.memory(trainer)
    if not memory.get("is saving"):
        yield from memory["progress"].look_alone("save", trainer.model)
        yield from _while_saving(call, trainer)


def _while_saving(call: Call, trainer: Any) -> HookBody:
    """One way to save calls the next, and one look is enough."""
    call.memory(trainer)["is saving"] = True
    try:
        yield RUN
    finally:
        call.memory(trainer)["is saving"] = False


def _progress(call: Call) -> Progress | None:
    notes = call.outer.notes if call.outer else {}
    trainer, progress = notes.get("trainer"), notes.get("progress")
    if trainer is None or trainer.optimizer is None:
        return None
    if progress is None or progress.optimizer() is not trainer.optimizer:
        online = any(hasattr(trainer, name) for name in ("reward_funcs", "reward_model"))
        progress = Progress(
            trainer.optimizer, call.peers, trainer.model, trainer=call.name_of(trainer), from_rewards=online
        )
        notes["progress"] = call.memory(trainer)["progress"] = progress
    return progress


def _norm(trainer: Any, notes: dict[str, Any]) -> Any:
    """Return one that all ranks share, or None. It is taken afresh if the user's code may have changed the gradient."""
    clipped = notes.pop("norm", None)
    own_code = _origin.own_callback(trainer, "on_pre_optimizer_step") or _origin.users_code(trainer, *_CLIPPING)
    # Otherwise it was the user who clipped, and perhaps only a part.
    from_trainer = clipped is not None and (trainer.args.max_grad_norm or hasattr(trainer, "_get_grad_norm"))
    plain = from_trainer and not own_code and not getattr(trainer, "use_vllm", False)
    notes["plain"] = trainer.optimizer if plain else None
    if (own_code or not from_trainer) and not trainer.is_fsdp_enabled:
        norm = _weights.gradient_norm(_weights.held_by(trainer.optimizer))
        if norm is not None:
            return norm
    return clipped if from_trainer else None


def _gap_of(call: Call, trainer: Any) -> Emit | None:
    """TRL has gathered it for its metrics."""
    attributes = vars(trainer)
    gaps = attributes.get("use_vllm") and "_metrics" in attributes and trainer._metrics["train"].get(_GAP)
    if not gaps:
        return None
    plain = _gap.is_plain(trainer.args) and not trainer.args.generation_kwargs
    step = trainer.state.global_step + 1
    return Emit(Step(step=step, trainer=call.name_of(trainer), absolute_gap=gaps[-1], plain_sampling=plain))
