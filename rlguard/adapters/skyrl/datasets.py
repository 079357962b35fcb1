"""Prompt sets that are filtered, empty, or smaller than a batch."""

from collections.abc import Sized
from typing import Any

from rlguard.adapters import _callers
from rlguard.adapters.datasets import _filters, _sources, _tables
from rlguard.adapters.skyrl._layout import PACKAGES, both
from rlguard.patch.call import Call
from rlguard.patch.guard import ATTEMPT, HookBody, guard, instance
from rlguard.rules.base import Fault
from rlguard.rules.data import dropped_rows, empty_dataset, malformed_row
from rlguard.rules.lifecycle import zero_steps

_LENGTH = "trainer.max_prompt_length"
_GONE = "the data is empty, or the length filter dropped every prompt"


@guard(
    *both("dataset.dataset:PromptDataset.__init__"),
    rules=[dropped_rows.RULE, empty_dataset.RULE, malformed_row.RULE],
    run_of=instance,
)
def length_filter(call: Call) -> HookBody:
    with _filters.watching(call.target.package) as filters:
        yield ATTEMPT
    if call.error is not None:
        for table in (each.before for each in filters if each.after is None):
            yield _sources.shown(_unreadable(call.instance.prompt_key, table), _sources.table(table))
        return
    reason = dropped_rows.too_long("the prompt", _LENGTH, call.instance.max_prompt_length)
    for filtered in filters:
        # Whether an empty set is fatal shows when the trainer gets it.
        fault = empty_dataset.check_filter({reason: filtered.dropped}, len(filtered.before), fatal=False)
        yield _sources.shown(fault, _sources.table(filtered.before))


@guard(
    *both("entrypoints.main_base:BasePPOExp.get_train_dataset"),
    rules=[empty_dataset.RULE, zero_steps.RULE],
    local_names=["prompts_dataset"],
    run_of=instance,
)
def entry_point(call: Call) -> HookBody:
    yield ATTEMPT
    dataset = call.crash_locals().get("prompts_dataset") if isinstance(call.error, AssertionError) else None
    if dataset is not None:
        yield _check_training_set(dataset, call.instance.cfg.trainer.train_batch_size)


@guard(
    *both("trainer:RayPPOTrainer.__init__"),
    rules=[empty_dataset.RULE, zero_steps.RULE],
    reads=["cfg", "train_dataset", "eval_dataset"],
    run_of=instance,
)
def trainer_sets(call: Call) -> HookBody:
    trainer, settings = call.instance, call["cfg"].trainer
    own = {name: _callers.defined_in(getattr(trainer, name, None), *PACKAGES) for name in ("train", "eval")}
    if not isinstance(call["train_dataset"], Sized) or not own["train"]:
        return
    if _callers.defined_in(trainer._build_train_dataloader_and_compute_training_steps, *PACKAGES):
        yield _check_training_set(call["train_dataset"], settings.train_batch_size)
    evals = call["eval_dataset"]
    if own["eval"] and settings.eval_interval > 0 and (evals is None or not len(evals)):
        yield empty_dataset.found(
            "eval set",
            cause=f"trainer.eval_interval={settings.eval_interval}, but "
            + ("data.val_data is not set" if evals is None else _GONE),
            fix=f"set data.val_data, raise {_LENGTH}, or set trainer.eval_interval=-1",
            # With resampling, the run may end before the step that evaluates.
            fatal=settings.eval_before_train or settings.algorithm.dynamic_sampling.type is None,
        )


def _unreadable(column: str, table: Any) -> Fault | None:
    if column not in table.column_names:
        fault = malformed_row.missing_column(column, table.column_names, "")
        fault.fix = f"rename one of them to {column!r}"
        return fault
    return malformed_row.check_column(column, map(malformed_row.chat_problem, _tables.cells(table, column)), len(table))


def _check_training_set(dataset: Sized, batch_size: int) -> Fault | None:
    if not len(dataset):
        return empty_dataset.found("training set", cause=_GONE, fix=f"check data.train_data, or raise {_LENGTH}")
    return zero_steps.check_rows(len(dataset), batch_size, "trainer.train_batch_size")
