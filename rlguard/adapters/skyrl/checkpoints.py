"""Checks what SkyRL's FSDP workers save and load. Its trainer hears their verdicts, and does the rotating."""

import os
from typing import Any

from rlguard.adapters import _shelf
from rlguard.adapters._shelf import Shelf
from rlguard.adapters.skyrl._layout import RESUMES, backend, both
from rlguard.adapters.torch import _files, _rates, _shards
from rlguard.adapters.transformers import _saved_model
from rlguard.core import sparing
from rlguard.events import Checkpoint, Resume
from rlguard.patch.guard import NOT_OURS, RUN, Call, HookBody, guard, instance
from rlguard.rules.repairs import Repair

_STRATEGY = "distributed.fsdp_strategy:FSDPStrategy"
_TOPIC = "saved"


@guard(*backend(f"{_STRATEGY}.save_checkpoint"), emits=[Checkpoint], reads=["model", "ckpt_dir"], run_of=instance)
def save(call: Call) -> HookBody:
    strategy, folder = call.instance, str(call["ckpt_dir"])
    if _files.is_remote(folder):
        yield NOT_OURS
    yield RUN
    files = _shards.names(rank := strategy.get_rank(), strategy.world_size, "model", "optim", "extra_state")
    fields = _shards.inspect(folder, files, _unwrapped(call["model"]))
    if not rank or not _shelf.is_sound(fields):
        call.run.channel.send(_TOPIC, {"folder": os.path.abspath(folder), "fields": fields})


@save.also(*both("trainer:RayPPOTrainer.save_checkpoints"), emits=[Checkpoint], run_of=instance)
def checkpoint(call: Call) -> HookBody:
    yield RUN
    _judge(call, call.instance)


@save.also(*both("trainer:RayPPOTrainer._cleanup_old_checkpoints"), emits=[Checkpoint], run_of=instance)
def rotation(call: Call) -> None:
    _judge(call, call.instance)


@save.also(*backend(f"{_STRATEGY}.save_hf_model"), emits=[Checkpoint], reads=["model", "output_dir"], run_of=instance)
def export(call: Call) -> HookBody:
    yield RUN
    if call.instance.get_rank() or _files.is_remote(folder := str(call["output_dir"])):
        return
    if fields := _saved_model.inspect_export(call, folder, _unwrapped(call["model"])):
        name = os.path.basename(_shards.whole_checkpoint(folder))
        call.emit(Checkpoint(**fields, name=f"the export {name}", role=os.path.basename(folder)))


@guard(
    *backend(f"{_STRATEGY}.load_checkpoint"),
    emits=[Resume],
    reads=["ckpt_dir", "optimizer", "scheduler", "load_optimizer_states"],
    run_of=instance,
)
def load(call: Call) -> HookBody:
    strategy, folder = call.instance, str(call["ckpt_dir"])
    if _files.is_remote(folder) or not os.path.isdir(folder):
        yield NOT_OURS
    files = _shards.names(strategy.get_rank(), strategy.world_size, "model", "extra_state", "optim")
    has_optimizer = os.path.exists(os.path.join(folder, files[-1]))
    fields = _shards.before_loading(folder, files if has_optimizer else files[:-1])
    call.emit(Resume(**fields))
    asked = _rates.bases(call["optimizer"], call["scheduler"])
    yield RUN
    rates = _rates.changed(asked, _rates.bases(call["optimizer"], call["scheduler"]))
    is_wanted = call["optimizer"] is not None and call["load_optimizer_states"]
    step = fields["name"].removeprefix(_shards.PREFIX)
    optimizer = {
        "lacks_optimizer": is_wanted and not has_optimizer,
        "resumed_step": int(step) if step.isdecimal() else 0,
    }
    call.emit(Resume(name=fields["name"], **rates, **optimizer, names=RESUMES))


@guard(*both("utils.trainer_utils:cleanup_old_checkpoints"), reads=["checkpoint_base_path"])
def cleanup(call: Call) -> None:
    """Each node runs this in a task of its own."""


@cleanup.also(*both("utils.trainer_utils:list_checkpoint_dirs"), inner=True)
def checkpoints_are_listed(call: Call) -> HookBody:
    """A rule has decided what to spare, and has said so."""
    yield RUN
    assert call.outer
    folder, spared = str(call.outer["checkpoint_base_path"]), sparing.spared(call.run.channel)
    others = [name for name in call.result if not _shelf.is_among(os.path.join(folder, name), spared)]
    if len(others) < len(call.result):
        yield Repair(lambda: call.with_result(others), "spared a checkpoint")


def _judge(call: Call, trainer: Any) -> None:
    by_folder: dict[str, list[dict[str, Any]]] = {}
    for note in call.run.channel.collect(_TOPIC):
        by_folder.setdefault(note["folder"], []).append(note["fields"])
    for folder, verdicts in by_folder.items():
        unsound = [fields for fields in verdicts if not _shelf.is_sound(fields)]
        fields = (unsound or verdicts)[0] | {"torn": [name for each in unsound for name in each.get("torn", ())]}
        shelf = Shelf.kept_in(call.memory(trainer), os.path.basename(folder), call.run.position.checkpoint)
        rotates = trainer.cfg.trainer.max_ckpts_to_keep > 0
        shelf.judge(call.run, call.place, _shards.whole_checkpoint(folder), fields, rotates=rotates)


def _unwrapped(model: Any) -> Any:
    return model.model if any(cls.__name__ == "HFModelWrapper" for cls in type(model).__mro__) else model
