"""Describes prompt sets that are filtered, empty, or smaller than a batch."""

import functools
from collections.abc import Sized
from typing import Any

from rlguard.adapters import _callers
from rlguard.adapters.datasets import _cells, _filters, _sources, _tables
from rlguard.adapters.skyrl._layout import PACKAGES, both
from rlguard.events import EVAL_SET, BadColumn, Dataset, Reason
from rlguard.patch.guard import ATTEMPT, Call, HookBody, guard, instance
from rlguard.rules.base import Fault
from rlguard.rules.lifecycle import zero_steps

_LENGTH = "trainer.max_prompt_length"
_GONE = "the data is empty, or the length filter dropped every prompt"


@guard(*both("dataset.dataset:PromptDataset.__init__"), emits=[Dataset], run_of=instance)
def length_filter(call: Call) -> HookBody:
    with _filters.watching(call.target.package) as filters:
        yield ATTEMPT
    for filtered in filters:
        dataset, table = call.instance, filtered.before
        seen: dict[str, Any] = {"length": len(table), "evidence": functools.partial(_sources.table, table)}
        if filtered.after is None:
            call.emit(Dataset(**seen, bad_columns=_unreadable(dataset.prompt_key, table)))
        elif call.error is None:  # whether an empty set is fatal shows when the trainer gets it
            reason = _filters.too_long("the prompt", _LENGTH, dataset.max_prompt_length)
            call.emit(Dataset(**seen, dropped={reason: filtered.dropped}, is_needed=False))


@guard(
    *both("entrypoints.main_base:BasePPOExp.get_train_dataset"),
    rules=[zero_steps.RULE],
    emits=[Dataset],
    local_names=["prompts_dataset"],
    run_of=instance,
)
def entry_point(call: Call) -> HookBody:
    yield ATTEMPT
    dataset = call.crash_locals().get("prompts_dataset") if isinstance(call.error, AssertionError) else None
    if dataset is not None:
        yield _check_training_set(call, dataset, call.instance.cfg.trainer.train_batch_size)


@guard(
    *both("trainer:RayPPOTrainer.__init__"),
    rules=[zero_steps.RULE],
    emits=[Dataset],
    reads=["cfg", "train_dataset", "eval_dataset"],
    run_of=instance,
)
def trainer_sets(call: Call) -> HookBody:
    trainer, settings = call.instance, call["cfg"].trainer
    own = {name: _callers.defined_in(getattr(trainer, name, None), *PACKAGES) for name in ("train", "eval")}
    if not isinstance(call["train_dataset"], Sized) or not own["train"]:
        return
    if _callers.defined_in(trainer._build_train_dataloader_and_compute_training_steps, *PACKAGES):
        yield _check_training_set(call, call["train_dataset"], settings.train_batch_size)
    evals = call["eval_dataset"]
    if own["eval"] and settings.eval_interval > 0 and (evals is None or not len(evals)):
        lack = "data.val_data is not set" if evals is None else _GONE
        reason = Reason(
            f"trainer.eval_interval={settings.eval_interval}, but {lack}",
            f"set data.val_data, raise {_LENGTH}, or set trainer.eval_interval=-1",
        )
        # With resampling, the run may end before the step that evaluates.
        is_needed = settings.eval_before_train or settings.algorithm.dynamic_sampling.type is None
        call.emit(Dataset(label=EVAL_SET, length=0, why_empty=reason, is_needed=is_needed))


def _unreadable(column: str, table: Any) -> list[BadColumn]:
    if column not in table.column_names:
        return _cells.missing(column, table.column_names)
    return _cells.in_column(column, map(_cells.chat_problem, _tables.cells(table, column)))


def _check_training_set(call: Call, dataset: Sized, batch_size: int) -> Fault | None:
    if len(dataset):
        return zero_steps.check_rows(len(dataset), batch_size, "trainer.train_batch_size")
    reason = Reason(_GONE, f"check data.train_data, or raise {_LENGTH}")
    call.emit(Dataset(label="training set", length=0, why_empty=reason))
    return None
