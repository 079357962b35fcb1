"""Checks what each rank of verl's FSDP saves and loads, in the workers."""

import os
from typing import Any

from rlguard.adapters import _shelf
from rlguard.adapters._shelf import Shelf
from rlguard.adapters.torch import _files, _rates, _shards
from rlguard.adapters.transformers import _saved_model
from rlguard.adapters.verl._names import RESUMES
from rlguard.core import sparing
from rlguard.events import Checkpoint, Resume
from rlguard.patch.guard import NOT_OURS, RUN, Call, HookBody, Target, guard, instance
from rlguard.rules.repairs import Repair

_MANAGER = "verl.utils.checkpoint.fsdp_checkpoint_manager:FSDPCheckpointManager"
_BASE = "verl.utils.checkpoint.checkpoint_manager:BaseCheckpointManager"
_KINDS = {"model": "model", "optimizer": "optim", "extra": "extra_state"}
_PATIENCE = 30.0
"""Seconds for which a rank waits for the others' verdicts. They have just met at a barrier."""


@guard(f"{_MANAGER}.save_checkpoint", emits=[Checkpoint], reads=["local_path", "max_ckpt_to_keep"], run_of=instance)
def save(call: Call) -> HookBody:
    if call["local_path"] is None or _files.is_remote(call["local_path"]):
        yield NOT_OURS
    yield RUN
    _check_once(call)


@save.also(Target(f"{_BASE}.register_checkpoint", "0.7.1"), emits=[Checkpoint], inner=True)
def rotation(call: Call) -> None:
    """Rank 0 comes here to remove the older ones."""
    if call.outer and call.outer.target.function_name == "save_checkpoint":
        _check_once(call.outer)


@save.also(f"{_MANAGER}.load_checkpoint", emits=[Resume], reads=["local_path"], run_of=instance)
def load(call: Call) -> HookBody:
    manager, folder = call.instance, call["local_path"]
    if folder is None or _files.is_remote(folder) or not os.path.isdir(folder):
        yield NOT_OURS
    fields = _shards.before_loading(folder, _own_files(manager, "load"))
    # The process that runs the loop loads this one next.
    if not manager.rank and os.path.exists(data := os.path.join(_shards.whole_checkpoint(folder), "data.pt")):
        fields = fields if fields.get("torn") else _shards.before_loading(os.path.dirname(data), ["data.pt"])
    call.emit(Resume(**fields))
    asked = _rates.bases(manager.optimizer, manager.lr_scheduler)
    yield RUN
    rates = _rates.changed(asked, _rates.bases(manager.optimizer, manager.lr_scheduler))
    section = {"actor": "actor_rollout_ref.actor.", "critic": "critic."}.get(_role(folder), "")
    names = RESUMES | {"use_the_new_rate": f"set {section}checkpoint.load_contents=[model], which keeps the place"}
    call.emit(Resume(name=fields["name"], **rates, names=names))
    if not fields.get("torn"):
        Shelf.kept_in(call.memory(manager), _role(folder)).last_sound = _shards.whole_checkpoint(folder)


@guard(f"{_BASE}.remove_previous_save_local_path", reads=["path"], run_of=instance)
def removal(call: Call) -> HookBody:
    """verl then forgets these paths, so one that is spared now is added to a later call."""
    memory, given = call.memory(call.instance), [call["path"]] if isinstance(call["path"], str) else list(call["path"])
    paths, spared = [*memory.get("spared", ()), *given], sparing.spared(call.run.channel)
    memory["spared"] = [path for path in paths if _shelf.is_among(path, spared)]
    if (removed := [path for path in paths if path not in memory["spared"]]) != given:
        yield Repair(lambda: call.with_arguments(path=removed), "spared a checkpoint")


def _check_once(call: Call) -> None:
    if call.notes.get("is judged"):
        return
    call.notes["is judged"], manager, folder = True, call.instance, os.path.abspath(call["local_path"])
    files = _own_files(manager, "save")
    fields = _shards.inspect(folder, files, manager.model if manager.should_save_model else None)
    if _shelf.is_sound(fields) and not manager.rank and manager.should_save_hf_model:
        export = _saved_model.inspect_export(call, os.path.join(folder, "huggingface"), manager.model)
        fields = fields if export is None or _shelf.is_sound(export) else export
    is_sound = _shelf.is_sound(fields)
    (unsound,), _ = call.run.channel.add_up("checkpoint", [int(not is_sound)], _PATIENCE)
    if manager.rank and is_sound:
        return
    shelf, rotates = Shelf.kept_in(call.memory(manager), _role(folder)), bool(call["max_ckpt_to_keep"])
    if not os.path.isdir(os.path.join(shelf.last_sound, _role(folder))):  # older releases remove it before the save
        shelf.last_sound = ""
    fields["unsound_ranks"] = unsound - (not is_sound)
    if manager.rank:
        call.emit(Checkpoint(**fields, name=os.path.basename(_shards.whole_checkpoint(folder)), role=_role(folder)))
    else:
        shelf.judge(call.run, call.place, _shards.whole_checkpoint(folder), fields, rotates=rotates)


def _own_files(manager: Any, verb: str) -> list[str]:
    kinds = [prefix for kind, prefix in _KINDS.items() if getattr(manager, f"should_{verb}_{kind}")]
    return _shards.names(manager.rank, manager.world_size, *kinds)


def _role(folder: str) -> str:
    """A supervised run has one model, and no folder for it."""
    return (
        "" if _shards.whole_checkpoint(folder) == os.path.abspath(folder) else os.path.basename(os.path.abspath(folder))
    )
