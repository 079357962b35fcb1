"""The Setup and the Tokens of verl's supervised trainers."""

from typing import Any

from rlguard.events import Setup, Split, Tokens
from rlguard.frameworks import _callers, _first_batches
from rlguard.frameworks.verl import _sft, _trainer
from rlguard.runtime.call import Call
from rlguard.runtime.guard import NOT_OURS, Emit, Steps, Unwatched, guard, instance
from rlguard.runtime.targets import Target

_BATCH, _MICRO, _RANKS = "data.train_batch_size", "data.micro_batch_size_per_gpu", "the data-parallel size"


@guard(
    "verl.utils.tracking:Tracking.__init__", emits=[Setup], supplies=["steps", "splits"], run_of=_callers.nearest_self
)
def training_begins(call: Call) -> Steps:
    """Each of these trainers starts by making a logger, on one rank."""
    trainer: Any = _callers.nearest_self(call)
    if not _sft.is_trainer(trainer) or not getattr(getattr(trainer, "train_dataloader", None), "batch_size", None):
        yield NOT_OURS
    if not hasattr(trainer, "training_client") and not _sft.is_surveyed(trainer.train_dataloader.dataset):
        yield Unwatched(type(trainer), "its dataset makes rows in its own way, so no loss mask is checked")
    loader, config = trainer.train_dataloader, trainer.config
    ranks, micro = getattr(loader.sampler, "num_replicas", 1), _trainer.setting(config, _MICRO)
    fixed = _trainer.setting(config, "data.use_dynamic_bsz") is False and micro and hasattr(trainer, "engine")
    harm = "an assertion fails in the first step"
    yield Emit(
        Setup(
            dataset_size=len(loader.dataset),
            batch_size=loader.batch_size * ranks,
            micro_batch_size=micro,
            data_parallel_size=ranks,
            steps=len(loader) * config.trainer.total_epochs if config.trainer.total_epochs else None,
            sizes={_BATCH: loader.batch_size * ranks, _MICRO: micro or 1, _RANKS: ranks},
            splits=[Split((_BATCH,), (_RANKS, _MICRO), harm, True, (_MICRO, _BATCH))] if fixed else (),
            names={"batch_size": _BATCH},
        )
    )


@guard(
    Target("verl.workers.engine_workers:TrainingWorker.train_batch", "0.7.1"),
    emits=[Tokens],
    reads=["data"],
    run_of=instance,
)
def first_batches(call: Call) -> Steps:
    data = call["data"]
    if "responses" in data or "loss_mask" not in data:  # RL comes here too
        yield NOT_OURS
    if not _first_batches.include(call):
        return
    trainer = _trainer.of(call)
    yield Emit(
        Tokens(
            ids=lambda: _unpadded(data, "input_ids"),
            loss_mask=lambda: [list(map(bool, row)) for row in _unpadded(data, "loss_mask")],
            limit=_trainer.setting(trainer, "config.data.max_length"),
            surveyed=_sft.is_surveyed(getattr(trainer, "train_dataset", None)),
            names={"max_length": "data.max_length"},
        )
    )


def _unpadded(data: Any, name: str) -> list[list[int]]:
    if data[name].is_nested or "attention_mask" not in data:
        return [row.tolist() for row in data[name].unbind()]
    return [row[kept].tolist() for row, kept in zip(data[name], data["attention_mask"].bool(), strict=True)]
