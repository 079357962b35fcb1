"""Compares the two sides of each preference pair, by the ids that the trainer has already made."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from rlguard.adapters.datasets import _dropped_pairs, _tables
from rlguard.adapters.transformers import _equal_sides, _origin, _tools
from rlguard.adapters.trl import _splits
from rlguard.adapters.trl._pairs import LAYOUTS, Truncation, columns_in, dpo_truncation
from rlguard.adapters.trl._splits import TRAIN, Split
from rlguard.adapters.trl._targets import COLLATOR, in_transformers, moved, stable
from rlguard.adapters.trl._training_pairs import TrainingPairs
from rlguard.events import Dataset
from rlguard.patch.guard import NOT_OURS, RUN, Call, HookBody, guard, instance
from rlguard.rules.data import identical_pair

# With these losses an identical pair has no gradient. Any other may still learn from it.
_MARGIN_LOSSES = {"sigmoid", "sigmoid_norm", "hinge", "ipo", "exo_pair", "robust", "discopop", "apo_zero", "udpo"}
_DPO_LOSS = ("get_batch_loss_metrics", "dpo_loss", "concatenated_forward", "concatenated_inputs")
_PATH = (*_origin.LOSS, *_DPO_LOSS, *_origin.LOADER)
_SAME_TEXT = ("chosen", "rejected")


@guard(
    stable("DPO", "__init__"),
    stable("Reward", "__init__"),
    *moved("cpo", "CPO", "__init__"),
    *moved("orpo", "ORPO", "__init__"),
    emits=[Dataset],
    subclasses=True,
    run_of=instance,
)
def identical_pairs(call: Call) -> HookBody:
    trainer = call.instance
    if not call.wants(identical_pair.RULE):
        return
    with _splits.watching_filters(trainer) as filters:
        yield RUN
    if not hasattr(trainer, "data_collator"):  # a subclass that puts off TRL's constructor
        return
    is_dpo = call.target.class_name == "DPOTrainer"
    truncation = dpo_truncation(trainer) if is_dpo else Truncation(_tools.length_setting(trainer))
    splits = _splits.of(trainer, filters)
    streamed = any(_tables.is_stream(split.dataset) for split in splits)
    call.memory(trainer.data_collator)["truncation"] = truncation if streamed else None
    if _tables.is_stream(trainer.train_dataset) and not _origin.collators_authors(trainer):
        call.run.census.has_seen_the_pairs = True
    for split in splits:
        if _tables.is_table(split.dataset):
            _announce(call, split, truncation)


@identical_pairs.also(COLLATOR, emits=[Dataset], reads=["features"], needs_memory="truncation", run_of=instance)
def streamed_pairs(call: Call) -> None:
    """They are only reported: a filter would change the stream's saved state."""
    truncation = call.memory(call.instance)["truncation"]
    reasons = (truncation.reason(row) if isinstance(row, Mapping) else None for row in call["features"])
    call.emit(Dataset(identical={row: reason for row, reason in enumerate(reasons) if reason}))


@identical_pairs.also(
    in_transformers("trainer:Trainer.train"),
    rules=[identical_pair.RULE],
    reads=["resume_from_checkpoint"],
    run_of=instance,
)
def training(call: Call) -> HookBody:
    """Only now is it known whether the run resumes, and what the user has changed since the trainer was built."""
    pairs: TrainingPairs | None = call.memory(call.instance).get("pairs")
    if pairs is None:
        yield NOT_OURS
    elif state_file := _resumed_state(call):
        yield from pairs.as_at_the_checkpoint(call, state_file)
    elif not call.must_repair(identical_pair.RULE):
        yield pairs.if_needed_after_all(call.instance, lambda: _users_code(call, pairs.held))
    yield RUN


@identical_pairs.also(in_transformers("trainer_callback:TrainerState.save_to_json"), reads=["json_path"], inner=True)
def checkpoint(call: Call) -> HookBody:
    yield RUN
    trainer, state_file = call.outer and call.outer.instance, Path(call["json_path"]).absolute()
    pairs = call.memory(trainer).get("pairs")
    if pairs and pairs.dropped and state_file.parent.name.startswith("checkpoint-"):
        _dropped_pairs.leave_marker(state_file, len(pairs.whole), pairs.dropped)


def _resumed_state(call: Call) -> Path | None:
    """Return the state file of the checkpoint to resume from. The trainer itself reports one that is missing."""
    from transformers.trainer import TRAINER_STATE_NAME, get_last_checkpoint

    folder, output = call["resume_from_checkpoint"], call.instance.args.output_dir
    if folder is True:
        folder = os.path.isdir(output) and get_last_checkpoint(output)
    state_file = Path(folder, TRAINER_STATE_NAME).absolute() if folder else None
    return state_file if state_file and state_file.is_file() else None


def _announce(call: Call, split: Split, truncation: Truncation) -> None:
    trainer, table = call.instance, split.dataset
    if not (columns := columns_in(table.column_names)):
        return
    found = {row: why for row, ids in enumerate(_tables.arrays(table, columns)) if (why := truncation.reason(ids))}
    rows = list(found)
    droppable = bool(rows) and split.label == TRAIN and _teaches_nothing(trainer, call.target.class_name)
    pairs = TrainingPairs(table, rows if droppable else [], trainer.args.max_steps)
    if split.label == TRAIN:
        call.memory(trainer)["pairs"] = pairs
        call.run.census.has_seen_the_pairs = True
    if _tools.of(trainer).prepares_rows:
        found = {row: _equal_sides.reason(trainer, ids) for row, ids in zip(rows, _chosen(table, rows), strict=True)}
    elif found and columns == list(LAYOUTS[0]) and set(_SAME_TEXT) <= set(table.column_names):
        # CPO and ORPO cut while they build the dataset, but keep the texts.
        texts = zip(rows, *(_tables.cells(table.select(rows), side) for side in _SAME_TEXT), strict=True)
        cut = identical_pair.cut(truncation.setting, trainer.max_length)
        found |= {row: cut for row, chosen, rejected in texts if chosen != rejected}
    event = split.event(
        trainer,
        identical=dict(zip(split.source_rows(rows), found.values(), strict=True)),
        users_code=_users_code(call, table) if droppable else "",
        held_back=pairs.what_has_counted_them(trainer) or _tools_code(trainer) if droppable else "",
    )
    _dropped_pairs.emit(call, event, (lambda: pairs.without(trainer, rows)) if droppable else None)


def _chosen(table: Any, rows: list[int]) -> Iterator[list[int]]:
    """Give the ids of each of these pairs' chosen side, after its prompt where that is kept apart."""
    columns = columns_in(table.column_names)
    parts = [*columns[2:], columns[0]]
    for row in _tables.arrays(table.select(rows), parts) if rows else ():
        yield [each for part in parts for each in row[part].tolist()]


def _users_code(call: Call, table: Any) -> str:
    trainer = call.instance
    return _origin.users_code(trainer, *_PATH) or _splits.own_collator(trainer) or _splits.own_transform(table)


def _tools_code(trainer: Any) -> str:
    collators = (
        f"{tool.name}'s collator comes after this check" for tool in _origin.collators_authors(trainer) if tool.name
    )
    return _origin.tools_code(trainer, *_PATH) or next(collators, "")


def _teaches_nothing(trainer: Any, name: str) -> bool:
    args = trainer.args
    if name == "RewardTrainer":
        return not getattr(args, "center_rewards_coefficient", None)
    losses = getattr(args, "loss_type", "unknown") if name == "DPOTrainer" else ["sft"]
    losses = [losses] if isinstance(losses, str) else losses
    return set(losses) <= _MARGIN_LOSSES and not getattr(args, "rpo_alpha", None)
