"""Checks what OpenRLHF saves and loads through DeepSpeed, in the offline trainers and in the workers of its RL."""

import functools
import math
import os
from collections.abc import Sized
from typing import Any

from rlguard.adapters import _shelf
from rlguard.adapters._shelf import Shelf
from rlguard.adapters.openrlhf import _offline
from rlguard.adapters.openrlhf._flags import flag, value
from rlguard.adapters.torch import _files, _rates
from rlguard.adapters.transformers import _saved_model
from rlguard.core import signals, sparing
from rlguard.events import Checkpoint, Resume
from rlguard.patch.guard import RUN, Call, HookBody, Target, guard, instance
from rlguard.rules.repairs import Repair

_STRATEGY = "openrlhf.utils.deepspeed.deepspeed:DeepspeedStrategy"
_SAVE = f"{_STRATEGY}.save_ckpt"
_PREFIX = "global_step"


@guard(_SAVE, emits=[Checkpoint], reads=["model", "save_dir", "tag"], run_of=instance)
def checkpoint(call: Call) -> HookBody:
    """DeepSpeed's files are pickles of its own objects, so they are only checked to be whole."""
    yield RUN
    if not call.instance.is_rank_0() or call["tag"] is None:
        return
    if type(getattr(call["model"], "checkpoint_engine", None)).__name__ != "TorchCheckpointEngine":
        return  # it writes in the background
    path = os.path.abspath(os.path.join(call["save_dir"], call["tag"]))
    files = _files.of_deepspeed(path)
    fields = {"torn": _files.torn(path, files), "files": len(files)}
    shelf = Shelf.kept_in(call.memory(call.instance), _role(call["save_dir"]))
    shelf.judge(call.run, call.place, path, fields, rotates=_offline.can_spare())


@checkpoint.also(
    f"{_STRATEGY}.save_model", emits=[Checkpoint], reads=["model", "tokenizer", "output_dir"], run_of=instance
)
def model_is_saved(call: Call) -> HookBody:
    yield RUN
    if not call.instance.is_rank_0():
        return
    model, path = call.instance._unwrap_model(call["model"]), os.path.abspath(call["output_dir"])
    if fields := _saved_model.inspect_export(call, path, model, call["tokenizer"]):
        names = {"save_beside": f"drop {flag('ds.lora.rank')}"}
        call.emit(Checkpoint(**fields, name=os.path.basename(path), names=names))


@checkpoint.also(f"{_STRATEGY}.load_ckpt", emits=[Resume], reads=["model", "load_dir", "tag"], run_of=instance)
def load(call: Call) -> HookBody:
    engine, folder = call["model"], os.path.abspath(call["load_dir"])
    newest = functools.partial(_files.newest_whole, folder, _PREFIX, _is_whole)
    if not (tag := call["tag"] or _latest(folder, engine)):
        if any(name.startswith(_PREFIX) and not name.endswith("_hf") for name in _files.listed(folder)):
            call.emit(Resume(was_not_found=True, newest_whole=newest, names=_names()))
        return
    path = os.path.join(folder, tag)
    torn = _files.torn(path, _files.of_deepspeed(path, call.instance.get_rank()))
    call.emit(Resume(name=tag, torn=torn, newest_whole=newest if torn else "", names=_names()))
    asked = _rates.bases(engine.optimizer, engine.lr_scheduler)
    yield RUN
    call.emit(
        Resume(name=tag, **_rates.changed(asked, _rates.bases(engine.optimizer, engine.lr_scheduler)), names=_names())
    )
    if not torn:
        Shelf.kept_in(call.memory(call.instance), _role(folder)).last_sound = path


@guard(*_offline.FIT, emits=[Resume], reads=["args", "consumed_samples", "num_update_steps_per_epoch"], run_of=instance)
def offline_start(call: Call) -> None:
    """These trainers keep their place as a number of samples, which holds under any batch size."""
    trainer, consumed = call.instance, call["consumed_samples"]
    dataset = getattr(getattr(trainer, "train_dataloader", None), "dataset", None)
    if not consumed or not isinstance(dataset, Sized) or call.run_of(dataset).census.removed["rlguard"]:
        return
    batch_size, samples = value(call["args"], "train.batch_size"), len(dataset) * trainer.epochs
    if consumed > samples:  # a finished run has consumed them all, and no more
        call.emit(
            Resume(resumed_step=math.ceil(consumed / batch_size), last_step=samples // batch_size, names=_names())
        )


@offline_start.also(
    Target("openrlhf.trainer.ppo_trainer:PPOTrainer.init_checkpoint_states", "0.9", remote=True),
    Target("openrlhf.trainer.ppo_trainer_async:TrainingActor.init_checkpoint_states", "0.9", remote=True),
    emits=[Resume],
    run_of=instance,
)
def rl_start(call: Call) -> HookBody:
    """A finished run is still in its last episode."""
    yield RUN
    state, episodes = call.result, value(call.instance.args, "train.num_episodes")
    if (step := state.get("global_step")) and state["episode"] >= episodes:
        names = _names() | {"more_steps": flag("train.num_episodes")}
        call.emit(
            Resume(resumed_step=step, last_step=min(step * episodes // (state["episode"] + 1), step), names=names)
        )


@guard(_SAVE, reads=["save_dir", "max_num"])
def rotation(call: Call) -> HookBody:
    """OpenRLHF makes room before it saves. A rule has decided what to spare, and has said so."""
    if call.instance.is_rank_0() and (spared := _spared_in(call, call["save_dir"])):
        call.notes["spared"] = spared
        yield Repair(
            lambda: call.with_arguments(max_num=call["max_num"] + len(spared)), "left room for a spared checkpoint"
        )


@rotation.also(Target(f"{_STRATEGY}._read_ckpt_metric", _offline.RANKS_BY_METRIC), inner=True)
def metric(call: Call) -> HookBody:
    """The one with the best metric goes last."""
    if call.outer and _shelf.is_among(call.arguments[-1], call.outer.notes.get("spared", [])):
        yield Repair(lambda: call.with_result(math.inf), "spared a checkpoint")


def _spared_in(call: Call, folder: str) -> list[str]:
    return [path for path in set(sparing.spared(call.run.channel)) if os.path.dirname(path) == os.path.abspath(folder)]


def _latest(folder: str, engine: Any) -> str:
    name = "latest_universal" if engine.load_universal_checkpoint() else "latest"
    with signals.suppress(OSError), open(os.path.join(folder, name)) as file:
        return file.read().strip()
    return ""


def _is_whole(path: str) -> bool:
    return not _files.torn(path, _files.of_deepspeed(path))


def _role(folder: str) -> str:
    return {"_actor": "actor", "_critic": "critic"}.get(os.path.basename(os.path.abspath(folder)), "")


def _names() -> dict[str, Any]:
    return {
        "start_from_weights": f"start from a saved model of that run, without {flag('ckpt.load_enable')}",
        "more_steps": flag("train.max_epochs"),
        "resume_from": "write the name of {} into the file 'latest' beside it",
    }
