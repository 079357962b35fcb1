"""Checks what a transformers.Trainer saves, and what is saved of its model afterwards."""

import os
import re
import threading
import weakref
from typing import Any

from rlguard.adapters import _callers, _shelf
from rlguard.adapters._shelf import Shelf
from rlguard.adapters.torch import _files, _inventory, _progress, _weights
from rlguard.adapters.transformers import (
    _adapters,
    _checkpoint_files,
    _embeddings,
    _origin,
    _saved_model,
    _tools,
    _trainer,
)
from rlguard.core import code_places, sparing
from rlguard.core.lifecycle import stacks
from rlguard.events import Checkpoint
from rlguard.patch.guard import NOT_OURS, RUN, Call, HookBody, Target, guard
from rlguard.rules.repairs import Repair

_TRAINER = "transformers.trainer:Trainer"
_SAVES = ("_save", "save_model", "_save_checkpoint", "_save_optimizer_and_scheduler")
_GATHER_UNDER_FSDP = "set FSDP's state dict type to FULL_STATE_DICT, and call trainer.save_model() on every rank"
_CHECKS: dict[str, Any] = {"emits": [Checkpoint]}


@guard(_trainer.BEGINS, run_of=_trainer.of_callbacks, **_CHECKS)
def training_begins(call: Call) -> HookBody:
    """Say now what every checkpoint will lack, unless other code than the trainer's may save it."""
    if not hasattr(trainer := _trainer.of_callbacks(call), "accelerator"):
        yield NOT_OURS
    yield RUN
    for module in trainer.model.modules():
        if hasattr(type(module), "save_pretrained"):
            call.memory(module)["trainer"] = weakref.ref(trainer)
    is_known = _origin.is_stock(trainer, *_SAVES) and not _has_a_saving_callback(trainer)
    if is_known and trainer.args.should_save and trainer.args.save_strategy != "no" and _saves_an_adapter(trainer):
        live = _inventory.of(trainer.model)
        held = None if trainer.is_deepspeed_enabled else set(map(id, _weights.held_by(trainer.optimizer)))
        lost = [
            each.name for each in _adapters.will_be_lost(trainer.model, live) if not held or id(each.tensor) in held
        ]
        trained = sum(each.is_trained for each in live)
        event = Checkpoint(trained=trained, missing=lost, is_an_adapter=True, names=_tools.of(trainer).names)
        call.run.emit(event, _trainer.place(trainer))


@training_begins.also(f"{_TRAINER}._save_checkpoint", reads=["trial"], subclasses=True, **_CHECKS)
def checkpoint(call: Call) -> HookBody:
    trainer, trial = call.instance, call.keyword("trial") or next(iter(call.arguments[2:]), None)
    call.notes["path"] = _checkpoint_files.path_of(trainer, trial)
    memory = call.memory(trainer)
    memory["the one before"] = call.run_of(trainer).position.checkpoint
    Shelf.kept_in(memory, resumed=memory["the one before"])
    yield RUN
    _check_once(call)


@training_begins.also(
    Target(f"{_TRAINER}._rotate_checkpoints", through="4.57.1"),
    Target("transformers.trainer_utils:rotate_checkpoints", "5.5"),
    inner=True,
    **_CHECKS,
)
def rotation(call: Call) -> None:
    """A subclass may write more afterwards, and is then judged when it has done so."""
    if call.outer and "path" in call.outer.notes:
        _check_once(call.outer, is_final=_origin.is_stock(call.outer.instance, "_save_checkpoint"))


@training_begins.also("transformers.trainer_callback:CallbackHandler.on_save", **_CHECKS)
def callbacks_have_saved(call: Call) -> HookBody:
    yield RUN
    trainer = _trainer.of_callbacks(call)
    if (path := call.memory(trainer).pop("awaits callbacks", None)) and (fields := _inspect(call, trainer, path)):
        _judge(call, trainer, path, fields)
        if not _shelf.is_sound(fields):  # it has passed for complete meanwhile
            run = call.run_of(trainer)
            run.position.checkpoint = call.memory(trainer)["the one before"]
            run.past.forget_save(path)


@training_begins.also(f"{_TRAINER}.save_model", reads=["output_dir"], subclasses=True, **_CHECKS)
def model_is_saved(call: Call) -> HookBody:
    trainer, given = call.instance, call.keyword("output_dir") or next(iter(call.arguments[1:]), None)
    yield RUN
    has_trained = _progress.following(getattr(trainer, "optimizer", None))
    if has_trained and trainer.args.should_save and not _is_within_a_save(call):
        _report(call, trainer, given or trainer.args.output_dir, trainer.model)


@training_begins.also(
    "transformers.modeling_utils:PreTrainedModel.save_pretrained",
    Target("peft.peft_model:PeftModel.save_pretrained", framework="transformers"),
    reads=["save_directory"],
    needs_memory="trainer",
    **_CHECKS,
)
def saved_by_the_script(call: Call) -> HookBody:
    """A save of some chosen adapters or tensors, or of a converted one, is not meant to hold the model as it is."""
    yield RUN
    trainer = call.memory(call.instance)["trainer"]()
    is_plain = not any(map(call.keyword, ("selected_adapters", "variant", "path_initial_model_for_weight_conversion")))
    is_whole = trainer and _embeddings.innermost(trainer.model) is _embeddings.innermost(call.instance)
    if is_plain and is_whole and not call.run_of(trainer).channel.rank() and not _is_within_a_save(call):
        _report(call, trainer, call["save_directory"], call.instance)


@guard(
    Target(f"{_TRAINER}._sorted_checkpoints", through="4.57.1"),
    Target("transformers.trainer_utils:sort_checkpoints", "5.5"),
)
def checkpoints_are_listed(call: Call) -> HookBody:
    """The trainer removes only what is on this list. A rule has decided what to spare, and has said so."""
    yield RUN
    caller = _callers.nearest(call)
    if caller and caller.f_globals.get("__name__", "").startswith("transformers."):
        spared = sparing.spared(call.run.channel)
        if len(others := [path for path in call.result if not _shelf.is_among(path, spared)]) < len(call.result):
            yield Repair(lambda: call.with_result(others), "spared a checkpoint")


def _check_once(call: Call, is_final: bool = True) -> None:
    """A torn file is torn whatever follows. For anything else, a callback may yet save what is missing."""
    trainer, path = call.instance, call.notes["path"]
    if call.notes.get("is judged") or not trainer.args.should_save:
        return
    may_change = not is_final or _has_a_saving_callback(trainer)
    fields = _inspect(call, trainer, path, quietly=may_change)
    call.notes["is judged"] = is_final
    if fields and (fields.get("torn") or not may_change or (is_final and _shelf.is_sound(fields))):
        call.notes["is judged"] = True
        _judge(call, trainer, path, fields)
    elif is_final and may_change:
        call.memory(trainer)["awaits callbacks"] = path


def _judge(call: Call, trainer: Any, path: str, fields: dict[str, Any]) -> None:
    run, rotates = call.run_of(trainer), bool(trainer.args.save_total_limit)
    Shelf.kept_in(call.memory(trainer)).judge(run, _trainer.place(trainer), path, fields, rotates=rotates)


def _report(call: Call, trainer: Any, folder: Any, model: Any) -> None:
    path = os.path.abspath(folder)
    if fields := _inspect(call, trainer, path, model):
        # With a state dict of the script's, or a file that other ranks are writing too, less can be told.
        if call.keyword("state_dict") is not None:
            fields["stale"] = []
        if not (fields.get("torn") and model is call.instance and call.run_of(trainer).channel.size() > 1):
            call.run_of(trainer).emit(Checkpoint(**fields, name=os.path.basename(path)), _trainer.place(trainer))


def _inspect(call: Call, trainer: Any, path: str, model: Any = None, quietly: bool = False) -> dict[str, Any] | None:
    """Return the fields of a Checkpoint, or None if it cannot be judged. The summary then has the reason."""
    is_stock = _origin.is_stock(trainer, *_SAVES)
    try:
        fields = _read(trainer, path, trainer.model if model is None else model, is_a_checkpoint=model is None)
        is_incomplete = fields.get("torn") or (fields.get("is_empty") and "trained" not in fields)
        if is_incomplete and _is_saving_in_the_background(trainer):
            raise _files.Unreadable("it is saved in the background")
        if is_incomplete and not fields.get("torn") and (not is_stock or _has_a_saving_callback(trainer)):
            raise _files.Unreadable("its weights are not where the trainer itself would save them")
    except _files.Unreadable as why:
        reason = f"a checkpoint is not compared with the model, as {why}"
        if not quietly:
            call.run_of(trainer).coverage.cannot_watch(type(trainer), reason, "checkpoints", is_usual=True)
        return None
    names = dict(_tools.of(trainer).names) | ({"gather": _GATHER_UNDER_FSDP} if trainer.is_fsdp_enabled else {})
    # Other code may save other values on purpose, such as an average of the weights.
    return fields | {"names": names} | ({} if is_stock else {"stale": []})


def _read(trainer: Any, path: str, model: Any, is_a_checkpoint: bool) -> dict[str, Any]:
    progress, is_on_one_node = _progress.following(trainer.optimizer), _checkpoint_files.is_on_one_node(trainer.args)
    is_sharded = _checkpoint_files.has_sharded_weights(path)
    has_states = is_a_checkpoint or is_sharded
    torn, count = _checkpoint_files.torn_states(path, None, is_on_one_node) if has_states else ([], 0)
    if torn := [name for name in torn if not name.startswith("rng_state")]:  # other ranks may still write theirs
        return {"torn": torn}
    changed = progress.changed_buffers if progress else ()
    if (fields := _saved_model.inspect(path, model, _trainer.processor_of(trainer), changed)) is not None:
        # A tensor that no gradient has reached, such as a vision tower's on text, loses nothing by being left out.
        idle = set(map(_inventory.plain, progress.unchanged() if progress else ())) & set(fields.get("missing", ()))
        if idle and fields.get("is_an_adapter"):
            fields["missing"] = [name for name in fields["missing"] if name not in idle]
            fields["trained"] -= len(idle)
        return fields
    return (_checkpoint_files.in_fsdps_shards(path, model) or {"files": count}) if is_sharded else {"is_empty": True}


def _is_within_a_save(call: Call) -> bool:
    return call.outer is not None and call.outer.target.function_name not in ("on_save", "on_train_begin")


def _saves_an_adapter(trainer: Any) -> bool:
    """Of a module of the user's around an adapter, the trainer saves all."""
    model = trainer.accelerator.unwrap_model(trainer.model)
    return bool(_adapters.configs_of(model)) and _callers.derives_from(model, "peft", "transformers")


def _has_a_saving_callback(trainer: Any) -> bool:
    methods = (getattr(type(each), "on_save", None) for each in trainer.callback_handler.callbacks)
    return any(method and not _callers.defined_in(method, "transformers", "trl") for method in methods)


def _is_saving_in_the_background(trainer: Any) -> bool:
    writer = getattr(trainer.model_wrapped, "checkpoint_engine", None) if trainer.is_deepspeed_enabled else None
    if writer is not None and type(writer).__name__ != "TorchCheckpointEngine":
        return True
    others = (stack for thread, stack in stacks.of_threads().items() if thread != threading.get_ident())
    paths = [path for stack in others for path, *_ in stack]
    is_at_work = any(
        code_places.is_users(path) or re.search(r"safetensors|serialization|/checkpoint/", path) for path in paths
    )
    return is_at_work and not _origin.is_stock(trainer, *_SAVES)
