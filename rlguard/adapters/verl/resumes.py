"""Checks, in the process that runs verl's loop, where a run starts and whether its end will be saved."""

import os
import pickle
import re
from typing import Any

from rlguard.adapters import _callers
from rlguard.adapters.torch import _loader_state
from rlguard.adapters.verl import _sft, _trainer
from rlguard.adapters.verl._names import RESUMES
from rlguard.core import signals
from rlguard.events import Resume, SavePlan
from rlguard.patch import releases, wrappers
from rlguard.patch.guard import RUN, Call, HookBody, Target, guard

_EMITS: dict[str, Any] = {"emits": [Resume, SavePlan], "run_of": lambda call: _owner(call)}


@guard(
    "verl.trainer.ppo.ray_trainer:RayPPOTrainer._load_checkpoint",
    Target("verl.trainer.ppo.v1.trainer_base:PPOTrainer._load_checkpoint", "0.9"),
    Target("verl.utils.checkpoint.checkpoint_handler:CheckpointHandler.load_checkpoint", "0.6"),
    **_EMITS,
)
def start(call: Call) -> HookBody:
    """Every trainer calls one of these, also if it has nothing to resume from."""
    yield RUN
    trainer, is_sft = _owner(call), call.target.class_name == "CheckpointHandler"
    loader, settings = getattr(trainer, "train_dataloader", None), _trainer.setting(trainer, "config.trainer")
    if loader is None or _trainer.setting(settings, "val_only") or not _has_verls_loop(trainer):
        return
    step, planned = (call.result if is_sft else trainer.global_steps) or 0, trainer.total_training_steps
    last = min(planned, (getattr(trainer, "steps_per_epoch", None) or len(loader)) * settings.total_epochs)
    if step:
        state = call.notes.get("state") or (None if is_sft else _state_on_disk(settings, step))
        was_finished = step == last and not _loader_state.has_another_batch_size(state, loader.batch_size)
        fields = {"resumed_step": step, "last_step": last, "was_finished": was_finished}
        call.emit(Resume(**fields, **_place(call, trainer, step, state), name=f"global_step_{step}", names=RESUMES))
    every = max(getattr(trainer, "save_freq", settings.save_freq), 0)
    if (every or is_sft) and _is_run_by_verls_command(call):
        call.emit(SavePlan(last_step=last, planned_steps=planned, save_every=every, resumed_step=step, names=RESUMES))


@start.also(
    Target("torchdata.stateful_dataloader.stateful_dataloader:StatefulDataLoader.load_state_dict", framework="verl"),
    reads=["state_dict"],
    inner=True,
)
def loader_state(call: Call) -> None:
    if call.outer:
        call.outer.notes["state"] = call["state_dict"]


def _owner(call: Call) -> Any:
    return _callers.nearest_self(call) if call.target.class_name == "CheckpointHandler" else call.instance


def _has_verls_loop(trainer: Any) -> bool:
    """A recipe's own loop may count its steps and make its saves in another way."""
    if _sft.is_trainer(trainer):
        return _is_verls_module(wrappers.of(trainer.fit)[-1].__globals__)
    return _callers.defined_in(trainer.fit, "verl")


def _is_run_by_verls_command(call: Call) -> bool:
    """A script that builds the trainer itself may save afterwards. Ray sends a command's code without its module."""
    is_a_command = re.compile(r"/verl/trainer/(main_ppo\w*|sft_trainer\w*)\.py$").search
    frames = (frame.f_code for frame in call.callers())
    return any(is_a_command(code.co_filename) and code.co_name in ("run", "run_sft") for code in frames)


def _is_verls_module(namespace: dict[str, Any]) -> bool:
    return str(getattr(namespace.get("__spec__"), "name", "")).startswith("verl.")


def _state_on_disk(settings: Any, step: int) -> dict[str, Any] | None:
    """verl leaves the file alone if, with the present batch size, the step ends an epoch."""
    import torch

    folder = os.path.join(settings.default_local_dir, f"global_step_{step}")
    path = os.path.join(settings.resume_from_path if settings.resume_mode == "resume_path" else folder, "data.pt")
    with signals.suppress(OSError, pickle.UnpicklingError, RuntimeError):
        return dict(torch.load(path, weights_only=True))
    return None


def _place(call: Call, trainer: Any, step: int, state: dict[str, Any] | None) -> dict[str, Any]:
    """With a fixed number of steps, a filter or a queue of its own, a step is not a batch of an epoch."""
    config, loader = trainer.config, trainer.train_dataloader
    mode = _trainer.setting(config, "trainer.v1.trainer_mode") if call.target.class_name == "PPOTrainer" else "sync"
    loaders = getattr(loader.sampler, "num_replicas", 1)
    draws_more = _trainer.setting(config, "algorithm.filter_groups.enable") or mode != "sync"
    draws_more = draws_more or _trainer.setting(config, "trainer.v1.sampler.sync_refill_failed_groups")
    if (
        draws_more
        or config.trainer.total_training_steps
        or (loader.batch_size or 0) * loaders != config.data.train_batch_size
    ):
        return {}
    plan = _loader_state.Plan(
        step, config.trainer.total_epochs, len(loader.sampler), loader.batch_size, "data.train_batch_size"
    )
    counts_epochs = call.target.class_name != "PPOTrainer" and releases.is_at_least("verl", "0.7")
    plan.loaders, plan.ends_with = loaders, "either" if counts_epochs else "steps"
    return _loader_state.place(state, plan)
