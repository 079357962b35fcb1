"""Finds and drops the pairs that RewardDataset would serve as the same tensor twice."""

import functools
import gc
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlguard.adapters import _callers
from rlguard.adapters.datasets import _dropped_pairs, _filters, _tables
from rlguard.adapters.openrlhf import _eval_sets, _pair_search
from rlguard.adapters.openrlhf._flags import flag, value
from rlguard.events import Dataset
from rlguard.patch import patching
from rlguard.patch.guard import NOT_OURS, RUN, Call, HookBody, guard, instance
from rlguard.rules.data import identical_pair
from rlguard.rules.repairs import Edits, remove_item, set_attribute, set_item

_STRATEGY = "openrlhf.utils.deepspeed.deepspeed:DeepspeedStrategy"
_LOSS = ("fit", "concatenated_forward", "concatenated_inputs")


@guard(
    "openrlhf.datasets.reward_dataset:RewardDataset.__init__",
    rules=[identical_pair.RULE],
    emits=[Dataset],
    subclasses=True,
    run_of=instance,
)
def identical_pairs(call: Call) -> HookBody:
    if not call.wants(identical_pair.RULE):
        return
    with _filters.watching("openrlhf") as filters:
        yield RUN
    dataset = call.instance
    if not hasattr(dataset, "chosens"):
        return
    size, is_eval_set = len(dataset.chosens), _eval_sets.is_being_built(call)
    state_file = None if is_eval_set else _resumed_state(dataset.strategy.args)
    marked = state_file and _dropped_pairs.at_checkpoint(state_file, size)
    found = _pair_search.identical_rows(dataset)
    rows = list(found)
    cut = identical_pair.cut(flag("data.max_len"), dataset.max_length)
    reasons = [cut if was_cut else identical_pair.DUPLICATE for was_cut in found.was_cut.values()]
    teaches = dataset.is_dpo and value(dataset.strategy.args, "model.nll_loss_coef")
    droppable = bool(rows) and not teaches and not is_eval_set and marked in (None, rows)
    event = _eval_sets.event(
        call,
        size,
        identical=dict(zip(_filters.source_rows(filters, rows, size), reasons, strict=True)),
        is_needed=False,
        users_code=lambda: _users_code(dataset) if found.is_final else "__getitem__",
        held_back=identical_pair.UNKNOWN_CHECKPOINT if droppable and state_file and not marked else "",
    )
    if not _dropped_pairs.emit(call, event, functools.partial(_drop, call, rows) if droppable else None) and marked:
        yield identical_pair.dropped_before(marked, size, functools.partial(_drop, call, marked))


@identical_pairs.also(
    f"{_STRATEGY}.setup_dataloader", rules=[identical_pair.RULE], reads=["replay_buffer", "shuffle", "sampler"]
)
def eval_loader(call: Call) -> HookBody:
    """A script of the user's may not have shown until now that this is its eval set."""
    dataset = call["replay_buffer"]
    if not hasattr(dataset, "chosens"):
        yield NOT_OURS
    dropped = call.memory(dataset).get("dropped")
    if not dropped or call["shuffle"] or call["sampler"] is not None or call.must_repair(identical_pair.RULE):
        return

    def put_back() -> Edits:
        columns = [set_attribute(dataset, name, each) for name, each in dropped.columns.items()]
        return [*columns, remove_item(call.memory(dataset), "dropped"), set_attribute(dropped, "rows", [])]

    cause = "their loader does not shuffle, so they are taken to be an eval set, whose metrics would change"
    yield identical_pair.needed_after_all(len(dropped.rows), cause, put_back)


@identical_pairs.also(f"{_STRATEGY}.save_ckpt", reads=["save_dir", "tag"])
def checkpoint(call: Call) -> HookBody:
    yield RUN
    for dropped in call.memory(call.instance).get("dropped sets", ()):
        # Each node may have a disk of its own.
        is_writer = os.environ.get("LOCAL_RANK", "0") == "0"
        if is_writer and dropped.rows and (state_file := _state_in(Path(call["save_dir"]), call["tag"])):
            _dropped_pairs.leave_marker(state_file, dropped.size, dropped.rows)


@dataclass
class _Dropped:
    size: int
    rows: list[int]
    columns: dict[str, Any]
    """They are as they were with those rows."""


def _drop(call: Call, rows: list[int]) -> Edits:
    dataset, size = call.instance, len(call.instance.chosens)
    # A subclass may hold further columns, which must stay in step.
    dropped = _Dropped(size, rows, {name: each for name, each in vars(dataset).items() if _is_column(each, size)})
    keep, of_the_run = _tables.without(size, rows), call.memory(dataset.strategy)
    edits = [set_attribute(dataset, name, _select(each, keep)) for name, each in dropped.columns.items()]
    if callable(getattr(dataset.strategy, "save_ckpt", None)):  # `rlguard check` builds many, with a stand-in
        edits.append(set_item(of_the_run, "dropped sets", [*of_the_run.get("dropped sets", ()), dropped]))
    return [*edits, set_item(call.memory(dataset), "dropped", dropped)]


def _resumed_state(args: Any) -> Path | None:
    """The commands count the rows before they load the checkpoint, so this cannot wait for that."""
    folder = value(args, "ckpt.load_enable") and value(args, "ckpt.path")
    return _state_in(Path(folder), None) if folder else None


def _state_in(folder: Path, tag: object) -> Path | None:
    """Return a file of DeepSpeed's checkpoint with that tag, or of the latest."""
    if tag is None and (folder / "latest").is_file():
        tag = (folder / "latest").read_text().strip()
    return None if tag is None else min((folder.absolute() / str(tag)).glob("*model_states.pt"), default=None)


def _users_code(dataset: Any) -> str:
    """The trainer is built later, so any class of the user's that could be it counts."""
    module, name = ("dpo_trainer", "DPOTrainer") if dataset.is_dpo else ("rm_trainer", "RewardModelTrainer")
    trainer = getattr(sys.modules.get(f"openrlhf.trainer.{module}"), name, None)
    if trainer and patching.subclasses_of(trainer):
        gc.collect()  # or a class that is no longer in use would count until some later time
    for cls in (trainer, *patching.subclasses_of(trainer)) if trainer else ():
        if method := _callers.first_override(cls, (*_LOSS, "__init__"), "openrlhf"):
            return f"{cls.__name__}.{method}"
    return _callers.first_override(dataset, ("collate_fn",), "openrlhf")


def _is_column(attribute: Any, size: int) -> bool:
    listed = isinstance(attribute, (list, tuple)) or getattr(attribute, "ndim", 0) > 0
    return bool(listed or _tables.is_table(getattr(attribute, "source", attribute))) and len(attribute) == size


def _select(column: Any, keep: list[int]) -> Any:
    if isinstance(column, (list, tuple)):
        return type(column)(column[row] for row in keep)
    if hasattr(column, "source"):  # a lazy column stays lazy, and its text stays out of memory
        return column.source.select(keep)[column.column_name]
    return column.select(keep) if _tables.is_table(column) else column[keep]
