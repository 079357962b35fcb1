"""The models' Setup, the Steps and the Weights of every OpenRLHF trainer. In the RL loop they come from the workers."""

from typing import Any

from rlguard.adapters import _callers
from rlguard.adapters.deepspeed import _deepspeed
from rlguard.adapters.torch import _models
from rlguard.adapters.torch._progress import Progress
from rlguard.events import Setup, Step, Weights
from rlguard.patch.call import Call
from rlguard.patch.guard import NOT_OURS, RUN, Emit, HookBody, guard, instance

_STRATEGY = "openrlhf.utils.deepspeed.deepspeed:DeepspeedStrategy"
_EMITS: dict[str, Any] = {"emits": [Step, Weights], "supplies": ["gradient_norm"]}
_CHECKPOINTS = ("save_checkpoint", "save_logs_and_checkpoints")


def _engine(call: Call) -> Any:
    """An Actor holds its engine, while a critic or a reward model is one."""
    model = call["model"]
    return model if hasattr(type(model), "backward") else getattr(model, "model", None)


@guard(
    f"{_STRATEGY}.backward",
    emits=[Setup],
    supplies=["trainable", "shared_with_reference"],
    reads=["loss", "model"],
    run_of=_engine,
)
def backward(call: Call) -> HookBody:
    engine = _engine(call)
    if not hasattr(type(engine), "was_step_applied"):
        return
    memory = call.memory(engine)
    if "progress" not in memory:
        trainer = _callers.nearest_self(call)
        online = hasattr(trainer, "replay_buffer")
        role = ("critic" if hasattr(trainer, "critic") else "policy") if online else "model"
        name = "" if online or trainer is None else call.name_of(trainer)
        memory["progress"] = Progress(
            engine.optimizer, call.peers, engine.module, trainer=name, role=role, from_rewards=online
        )
        models = _models.fields(engine.module, engine.optimizer, getattr(trainer, "ref_model", None))
        yield Emit(Setup(**models, tokenizer=getattr(trainer, "tokenizer", None), **_sizes(engine)))
    memory["progress"].losses.append(call["loss"].detach() / engine.gradient_accumulation_steps())


@backward.also(*_deepspeed.STEP("openrlhf"), run_of=instance, **_EMITS)
def engine_step(call: Call) -> HookBody:
    if not (progress := call.memory(call.instance).get("progress")):
        yield NOT_OURS
        return
    yield from _deepspeed.at_step(call, progress)


@backward.also(*_deepspeed.NORMS("openrlhf"), inner=True)
def zero_norms(call: Call) -> HookBody:
    yield from _deepspeed.at_norms(call)


@backward.also(*_deepspeed.UPDATES("openrlhf"), inner=True, **_EMITS)
def zero_update(call: Call) -> HookBody:
    yield from _deepspeed.at_update(call)


@backward.also(f"{_STRATEGY}.save_ckpt", f"{_STRATEGY}.save_model", emits=[Weights], reads=["model"], run_of=_engine)
def saving(call: Call) -> HookBody:
    """Every rank comes here, before the old checkpoints are removed."""
    if progress := call.memory(_engine(call)).get("progress"):
        midway = call.target.function_name == "save_ckpt" or any(
            each.f_code.co_name in _CHECKPOINTS for each in call.callers()
        )
        yield from progress.look("save" if midway else "end")
    yield RUN


def _sizes(engine: Any) -> dict[str, int]:
    return {
        "batch_size": engine.train_batch_size(),
        "micro_batch_size": engine.train_micro_batch_size_per_gpu(),
        "data_parallel_size": engine.dp_world_size,
    }
