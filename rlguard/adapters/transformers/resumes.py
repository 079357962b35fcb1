"""Checks that a transformers.Trainer goes on with its checkpoint's weights, optimizer and place in the data."""

import json
import os
from collections.abc import Sized
from typing import Any

from rlguard.adapters.torch import _files, _inventory, _rates
from rlguard.adapters.transformers import _checkpoint_files, _origin, _place_in_data, _saved_model, _tools, _trainer
from rlguard.adapters.transformers._checkpoint_files import PREFIX, STATE
from rlguard.core import signals
from rlguard.events import Resume, Saved
from rlguard.patch.guard import NOT_OURS, RUN, Call, HookBody, Target, guard, instance

_TRAINER = "transformers.trainer:Trainer"
_NAMES = {
    "start_from_weights": "load the model from the checkpoint, and train without resume_from_checkpoint",
    "more_steps": "num_train_epochs or max_steps",
    "save_the_optimizer": "resume from a checkpoint that has optimizer.pt, which save_only_model leaves out",
}


@guard(_trainer.TRAIN, emits=[Resume], reads=["resume_from_checkpoint"], run_of=instance)
def train(call: Call) -> HookBody:
    trainer, given = call.instance, call["resume_from_checkpoint"]
    if not (folder := _folder(trainer, given)):
        in_config = given is None and not _tools.of(trainer).prepares_rows and not trainer.state.global_step
        if in_config and (ignored := _folder(trainer, trainer.args.resume_from_checkpoint)):
            _emit(call, trainer, ignored, is_not_read=True)
        yield NOT_OURS
    call.notes["folder"], args = folder, trainer.args
    is_all_here = _checkpoint_files.is_on_one_node(args)

    def is_whole(path: str) -> bool:
        return not _checkpoint_files.torn_for_a_resume(path, None, is_all_here)

    torn = _checkpoint_files.torn_for_a_resume(folder, args.process_index, is_all_here)
    if not _origin.is_stock(trainer, "_load_from_checkpoint"):  # it may keep its weights elsewhere
        torn = [name for name in torn if name == STATE or os.path.exists(os.path.join(folder, name))]
    if torn:
        _emit(
            call,
            trainer,
            folder,
            torn=torn,
            newest_whole=_files.newest_whole(os.path.dirname(folder), PREFIX, is_whole),
        )
    yield RUN


@train.also(f"{_TRAINER}._issue_warnings_after_load", reads=["load_result"], inner=True)
def weights_are_loaded(call: Call) -> None:
    if call.outer:
        call.outer.notes.setdefault("load", call["load_result"])


@train.also(Target(f"{_TRAINER}.set_initial_training_values", "4.48"), reads=["dataloader"], inner=True)
def epoch_is_measured(call: Call) -> HookBody:
    yield RUN
    if call.outer and isinstance(call.instance.train_dataset, Sized) and isinstance(call["dataloader"], Sized):
        call.outer.notes["epoch"] = _place_in_data.Epoch(call.result[1], len(call["dataloader"]))


@train.also(
    f"{_TRAINER}._load_optimizer_and_scheduler",
    "transformers.integrations.deepspeed:deepspeed_load_checkpoint",
    inner=True,
)
def optimizer_is_loaded(call: Call) -> None:
    if call.outer:
        call.outer.notes.setdefault("rates", _base_rates(call.outer.instance))


@train.also(_trainer.BEGINS, emits=[Resume], inner=True)
def begins(call: Call) -> HookBody:
    """A callback may go on to change the weights, or to set the rate that the user wants."""
    outer = call.outer
    if not outer or (trainer := outer.instance).callback_handler is not call.instance:
        return
    folder, state = outer.notes["folder"], trainer.state
    weights = _unloaded(trainer, folder, outer.notes.get("load"))
    yield RUN
    with open(os.path.join(folder, STATE), "rb") as file:
        old = json.load(file)
    if weights:
        own_code = _origin.users_code(trainer, "_load_from_checkpoint") or _origin.own_callback(
            trainer, "on_train_begin"
        )
        newest = _files.newest_whole(os.path.dirname(folder), PREFIX, lambda path: _would_load(trainer, path, folder))
        _emit(call, trainer, folder, **weights, newest_whole=newest, users_code=own_code)
    if state.global_step >= state.max_steps > 0:
        is_over = state.global_step == old.get("max_steps") == state.max_steps
        _emit(call, trainer, folder, resumed_step=state.global_step, last_step=state.max_steps, was_finished=is_over)
        return
    fields: dict[str, Any] = _rates.changed(outer.notes.get("rates", []), _base_rates(trainer))
    if _origin.is_stock(trainer, "_load_optimizer_and_scheduler"):
        fields["lacks_optimizer"] = not _checkpoint_files.has_an_optimizer(folder)
    if (epoch := outer.notes.get("epoch")) and state.global_step == old["global_step"]:
        fields |= _place_in_data.fields(trainer, folder, old, epoch)
    _emit(call, trainer, folder, **fields, resumed_step=state.global_step)
    if not weights and call.run.position.checkpoint:
        call.run.position.checkpoint = state.global_step, folder
        call.run.past.saves.append(Saved(state.global_step, folder, bool(trainer.args.save_total_limit)))
    outer.notes["is in place"] = "why_elsewhere" not in fields


@train.also(_trainer.in_accelerate("data_loader:SeedableRandomSampler.__iter__"), emits=[Resume], inner=True)
def rows_are_shuffled(call: Call) -> None:
    """In older releases, the loader that passes over the first batches has lost the number of its epoch."""
    if (outer := call.outer) and "epoch" in outer.notes and outer.notes.pop("is in place", False):
        fields = _place_in_data.under_another_shuffle(outer.instance, call.instance.epoch, outer.notes["epoch"])
        _emit(call, outer.instance, outer.notes["folder"], **fields)


def _folder(trainer: Any, given: Any) -> str:
    """The trainer itself reports a folder that is missing."""
    from transformers.trainer_utils import get_last_checkpoint

    output = trainer.args.output_dir
    if given is True or str(given).lower() == "true":
        given = os.path.isdir(output) and get_last_checkpoint(output)
    return os.path.abspath(given) if given and os.path.isdir(given) else ""


def _emit(call: Call, trainer: Any, folder: str, **fields: Any) -> None:
    call.run.emit(Resume(**fields, name=os.path.basename(folder), names=_NAMES), _trainer.place(trainer))


def _base_rates(trainer: Any) -> list[float]:
    return _rates.bases(trainer.optimizer, trainer.lr_scheduler)


def _unloaded(trainer: Any, folder: str, load: Any) -> dict[str, Any]:
    """Return the fields of a Resume, if some trained tensors have not been loaded. DeepSpeed and FSDP insist on all."""
    live = [each for each in _inventory.of(trainer.model) if each.is_trained]
    if load is not None:
        missing = set(map(_inventory.plain, load.missing_keys))
        lacking = [each.name for each in live if missing.issuperset(map(_inventory.plain, each.names))]
        unused = next(iter(load.unexpected_keys), "")
    else:
        found = {} if _checkpoint_files.has_sharded_weights(folder) else _inspect(trainer, folder)
        lacking, unused = found.get("missing") or found.get("stale", []), ""
        if found.get("is_empty"):
            lacking = [each.name for each in live]
    return {"not_loaded": lacking, "trained": len(live), "unused_name": unused} if lacking else {}


def _would_load(trainer: Any, path: str, instead_of: str) -> bool:
    if path == instead_of or _checkpoint_files.torn_for_a_resume(path, None, is_all_here=False):
        return False
    found = _inspect(trainer, path)
    return bool(found) and not any(found.get(name) for name in ("is_empty", "missing", "misnamed", "partial"))


def _inspect(trainer: Any, folder: str) -> dict[str, Any]:
    with signals.suppress(_files.Unreadable):
        return _saved_model.inspect(folder, trainer.model) or {}
    return {}
