"""Gives the models' Setup, the Steps and the Weights in verl's workers, whose FSDP code skips a bad step."""

from typing import Any

from rlguard.adapters import _callers
from rlguard.adapters.torch import _models
from rlguard.adapters.torch._progress import Progress
from rlguard.events import Setup, Step, Weights
from rlguard.patch.guard import NOT_OURS, RUN, Call, HookBody, Target, guard

_ENGINE = "verl.workers.engine.base:BaseEngine"
_OLDER = {
    "actor": "verl.workers.actor.dp_actor:DataParallelPPOActor",
    "critic": "verl.workers.critic.dp_critic:DataParallelPPOCritic",
}
_LAST_OLDER = "0.7.1"
_STEPS: dict[str, Any] = {"emits": [Step, Weights]}
_SETUP: dict[str, Any] = {"emits": [Setup]}


def _part(call: Call, name: str) -> Any:
    """Return that part of an engine, a checkpoint manager, or an older actor or critic."""
    attributes = vars(call.instance)
    return next((attributes[key] for key in (name, f"actor_{name}", f"critic_{name}") if key in attributes), None)


def _optimizer(call: Call) -> Any:
    return _part(call, "optimizer")


@guard(
    Target(f"{_ENGINE}.forward_backward_batch", "0.6"),
    reads=["data", "forward_only"],
    subclasses=True,
    run_of=_optimizer,
    **_SETUP,
)
def engine_batch(call: Call) -> HookBody:
    if call["forward_only"] or _optimizer(call) is None:
        return
    data = call["data"]
    online = "responses" in (data if hasattr(data, "batch_size") else data.batch)
    critic = (
        getattr(call.instance.model_config, "model_type", "") == "value_model"
        or "ValueHead" in type(call.instance).__name__
    )
    progress = _begin(call, "critic" if critic else "policy" if online else "model")
    yield RUN
    losses = call.result.get("loss") if isinstance(call.result, dict) else None
    progress.losses.extend(each for each in losses or () if isinstance(each, float))


@engine_batch.also(
    Target(f"{_OLDER['actor']}.update_policy", through=_LAST_OLDER),
    Target(f"{_OLDER['critic']}.update_critic", through=_LAST_OLDER),
    run_of=_optimizer,
    **_SETUP,
)
def older_update(call: Call) -> None:
    _begin(call, "policy" if hasattr(call.instance, "actor_module") else "critic")


@engine_batch.also(
    Target(f"{_ENGINE}.optimizer_step", "0.6"),
    *(Target(f"{each}._optimizer_step", through=_LAST_OLDER) for each in _OLDER.values()),
    subclasses=True,
    run_of=_optimizer,
    **_STEPS,
)
def optimizer_step(call: Call) -> HookBody:
    if not (progress := call.memory(_optimizer(call)).get("progress")):
        yield NOT_OURS
        return
    progress.prepare()
    yield RUN
    home = call.function.__globals__["__name__"]
    known = home.startswith("verl.") and ("fsdp" in home or ".dp_" in home) and _callers.has_last_word(call)
    is_number = isinstance(call.result, float) or getattr(call.result, "ndim", None) == 0
    progress.after_update(
        [call.result] if is_number else [],
        skips=known or None,
        scaled=getattr(call.instance, "scaler", None) is not None,
        users_code="" if home.startswith("verl.") else call.target.function_name,
    )


@engine_batch.also(Target(f"{_ENGINE}.lr_scheduler_step", "0.6"), emits=[Weights], subclasses=True, run_of=_optimizer)
def schedule(call: Call) -> HookBody:
    """Only its schedule tells a worker that the run has ended."""
    yield RUN
    engine, progress = call.instance, call.memory(_optimizer(call)).get("progress")
    last = getattr(getattr(engine, "optimizer_config", None), "total_training_steps", None)
    if progress and last and getattr(getattr(engine, "lr_scheduler", None), "last_epoch", None) == last:
        call.memory(_optimizer(call))["ended"] = True
        progress.look("end")


@engine_batch.also(
    Target(f"{_ENGINE}.save_checkpoint", "0.6"),
    "verl.utils.checkpoint.fsdp_checkpoint_manager:FSDPCheckpointManager.save_checkpoint",
    emits=[Weights],
    subclasses=True,
    run_of=_optimizer,
)
def saving(call: Call) -> None:
    """An engine calls its checkpoint manager, and the older workers have only that."""
    memory = call.memory(_optimizer(call))
    has_looked = call.outer is not None and call.outer.target.function_name == "save_checkpoint"
    if "progress" in memory and "ended" not in memory and not has_looked:
        memory["progress"].look("save")


def _begin(call: Call, role: str) -> Progress:
    return _models.follow(call, _optimizer(call), _part(call, "module"), role)
