"""Gives the Setup and the Tokens of verl's supervised trainers."""

from typing import Any

from rlguard.adapters import _callers
from rlguard.adapters.torch._first_batches import FirstBatches, unpadded
from rlguard.adapters.transformers import _embeddings, _vocabulary
from rlguard.adapters.transformers._embeddings import LateIds
from rlguard.adapters.verl import _sft, _trainer
from rlguard.core import settings
from rlguard.events import Division, Setup, Tokens
from rlguard.patch.guard import ATTEMPT, NOT_OURS, Call, HookBody, Target, guard, instance
from rlguard.rules.tokens import unknown_token

_BATCH, _MICRO, _RANKS = "data.train_batch_size", "data.micro_batch_size_per_gpu", "the data-parallel size"


@guard(
    "verl.utils.tracking:Tracking.__init__",
    emits=[Setup],
    run_of=_callers.nearest_self,
)
def training_begins(call: Call) -> HookBody:
    """Each of these trainers starts by making a logger, on one rank."""
    trainer: Any = _callers.nearest_self(call)
    if not _sft.is_trainer(trainer) or not getattr(getattr(trainer, "train_dataloader", None), "batch_size", None):
        yield NOT_OURS
    if not hasattr(trainer, "training_client") and not _sft.is_surveyed(trainer.train_dataloader.dataset):
        reason = "its dataset makes rows in its own way, so no loss mask is checked"
        call.run.coverage.cannot_watch(type(trainer), reason, "datasets", "batches")
    loader, config = trainer.train_dataloader, trainer.config
    ranks, micro = getattr(loader.sampler, "num_replicas", 1), _trainer.setting(config, _MICRO)
    fixed = _trainer.setting(config, "data.use_dynamic_bsz") is False and micro and hasattr(trainer, "engine")
    harm = "an assertion fails in the first step"
    call.emit(
        Setup(
            tokenizer=getattr(loader.dataset, "tokenizer", None),
            optimizer=lambda: _trainer.optimizer(_trainer.setting(config, "optim")),
            dataset_size=len(loader.dataset),
            rows=call.run_of(loader.dataset).census.count(len(loader.dataset)),
            batch_size=loader.batch_size * ranks,
            micro_batch_size=micro,
            data_parallel_size=ranks,
            steps=_steps(loader, config),
            sizes={_BATCH: loader.batch_size * ranks, _MICRO: micro or 1, _RANKS: ranks},
            divisions=[Division((_BATCH,), (_RANKS, _MICRO), harm, True, (_MICRO, _BATCH))] if fixed else (),
            names={"batch_size": _BATCH},
        )
    )


def _steps(loader: Any, config: Any) -> int | None:
    epochs, most = config.trainer.total_epochs, _trainer.setting(config, "trainer.total_training_steps")
    return min(len(loader) * epochs, most or len(loader) * epochs) if epochs else None


@guard(
    Target("verl.workers.engine_workers:TrainingWorker.train_batch", "0.7.1"),
    rules=[unknown_token.RULE],
    emits=[Tokens],
    reads=["data"],
    run_of=instance,
)
def first_batches(call: Call) -> HookBody:
    data = call["data"]
    if "responses" in data or "loss_mask" not in data:  # RL comes here too
        yield NOT_OURS
    late, model = LateIds(ahead=0), getattr(call.instance.engine, "module", None)
    config, first = call.instance.model_config, FirstBatches.kept_in(call.memory(call.instance))
    late.see([data["input_ids"]])
    if not first.done:
        trainer, attention = _trainer.of(call), data.get("attention_mask", None)
        ids, masks = (unpadded(data[name], attention) for name in ("input_ids", "loss_mask"))
        limit = _trainer.setting(trainer, "config.data.max_length")
        surveyed = _sft.is_surveyed(getattr(trainer, "train_dataset", None))
        call.emit(
            Tokens(
                **_vocabulary.fields(config.tokenizer, config.generation_config),
                **_embeddings.fields(model, config.tokenizer, [data["input_ids"]], as_it_is=attention is None),
                ids=ids,
                loss_mask=[[bool(each) and at > 0 for at, each in enumerate(mask)] for mask in masks],
                teaches="answers" if any(1 in mask and mask.index(1) > 1 for mask in masks) else "text",
                limit=limit,
                cut=[len(row) == limit for row in ids],
                # A row that fills the limit need not have been cut, so only the survey says so.
                cuts_are_known=True,
                masks_are_known=surveyed,
                shuffled=True,
                last=first.count(len(ids)) or bool(settings.REHEARSAL_FOLDER),
                names={"max_length": "data.max_length"},
            )
        )
    yield ATTEMPT
    yield late.explain(call, model, config.tokenizer, {})
