"""Follows each OpenRLHF trainer's model through its backward passes and saves. In RL that is in the workers."""

from typing import Any

from rlguard.adapters import _callers
from rlguard.adapters.deepspeed import _zero
from rlguard.adapters.openrlhf._flags import flag
from rlguard.adapters.torch import _models
from rlguard.events import Setup, Step, Weights
from rlguard.patch.guard import RUN, Call, HookBody, guard, instance
from rlguard.rules.learning import lost_gradient

_STRATEGY = "openrlhf.utils.deepspeed.deepspeed:DeepspeedStrategy"
_CHECKPOINTS = ("save_checkpoint", "save_logs_and_checkpoints")


def _engine(call: Call) -> Any:
    """An Actor holds its engine, while a critic or a reward model is one."""
    model = call["model"]
    return model if hasattr(type(model), "backward") else getattr(model, "model", None)


@guard(
    f"{_STRATEGY}.backward",
    emits=[Setup, Step, Weights],
    reads=["loss", "model"],
    run_of=_engine,
)
def backward(call: Call) -> None:
    """Follow the engine's optimizer from its first backward pass on. DeepSpeed's layer then sees its steps."""
    engine = _engine(call)
    if not hasattr(type(engine), "was_step_applied"):
        return
    memory = call.memory(engine)
    if "progress" not in memory:
        trainer = _callers.nearest_self(call)
        online = hasattr(trainer, "replay_buffer")
        role = ("critic" if hasattr(trainer, "critic") else "policy") if online else "model"
        if not online and trainer is not None:
            call.run.name_after(trainer)
        more = {"tokenizer": getattr(trainer, "tokenizer", None), **_sizes(engine)}
        reference = getattr(trainer, "ref_model", None)
        memory["progress"] = _models.follow(call, engine.optimizer, engine.module, role, reference, **more)
    memory["progress"].losses.append(call["loss"].detach() / engine.gradient_accumulation_steps())


@backward.also(f"{_STRATEGY}.save_ckpt", f"{_STRATEGY}.save_model", emits=[Weights], reads=["model"], run_of=_engine)
def saving(call: Call) -> HookBody:
    """Every rank comes here, before the old checkpoints are removed."""
    if progress := call.memory(_engine(call)).get("progress"):
        midway = call.target.function_name == "save_ckpt" or any(
            each.f_code.co_name in _CHECKPOINTS for each in call.callers()
        )
        progress.look("save" if midway else "end")
    yield RUN


def _sizes(engine: Any) -> dict[str, int]:
    return {
        "batch_size": engine.train_batch_size(),
        "micro_batch_size": engine.train_micro_batch_size_per_gpu(),
        "data_parallel_size": engine.dp_world_size,
    }


@guard(
    "openrlhf.utils.deepspeed.deepspeed:DeepspeedStrategy.backward",
    rules=[lost_gradient.RULE],
    reads=["model"],
    run_of=instance,
)
def accumulation(call: Call) -> HookBody:
    model = call["model"]
    # An Actor holds its engine, while a critic or a reward model is one.
    pending = _zero.Pending(model if hasattr(type(model), "backward") else getattr(model, "model", None))
    if pending:
        yield RUN
        yield pending.check(*_early_boundary(call))


def _early_boundary(call: Call) -> tuple[str, str]:
    stage_3 = f"use {flag('ds.zero_stage')} 3"
    if getattr(call.instance, "use_dynamic_batch", False):
        dynamic = flag("train.dynamic_batch_enable")
        return f"with {dynamic}, DeepSpeed takes every micro-batch for a step's last", f"{stage_3}, or drop {dynamic}"
    return _zero.EARLY_BOUNDARY, stage_3
