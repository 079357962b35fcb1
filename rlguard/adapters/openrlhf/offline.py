"""Gives the Setup and the Tokens of OpenRLHF's offline trainers, and explains ids that the model lacks."""

from collections.abc import Sized
from typing import Any

from rlguard.adapters import _callers
from rlguard.adapters.openrlhf import _offline
from rlguard.adapters.openrlhf._flags import flag, value
from rlguard.adapters.torch import _models
from rlguard.adapters.torch._first_batches import FirstBatches
from rlguard.adapters.transformers import _embeddings, _vocabulary
from rlguard.adapters.transformers._embeddings import LateIds
from rlguard.core import settings
from rlguard.events import Setup, Tokens
from rlguard.patch.guard import ATTEMPT, RUN, Call, HookBody, guard, instance
from rlguard.rules.tokens import unknown_token


@guard(
    *_offline.FIT,
    rules=[unknown_token.RULE],
    emits=[Setup],
    reads=["args", "num_update_steps_per_epoch"],
    run_of=instance,
)
def fit(call: Call) -> HookBody:
    trainer, dataset = call.instance, _training_set(call.instance)
    if dataset is None:
        return
    size, steps = len(dataset) if isinstance(dataset, Sized) else None, call["num_update_steps_per_epoch"]
    call.emit(
        Setup(
            model=trainer.model,
            reference_model=getattr(trainer, "ref_model", None),
            tokenizer=_tokenizer(trainer),
            optimizer=lambda: _models.settings_of(trainer.optimizer),
            micro_batch_size=value(call["args"], "train.micro_batch_size"),
            dataset_size=size,
            rows=call.run_of(dataset).census.count(size),
            batch_size=value(call["args"], "train.batch_size"),
            steps=steps * trainer.epochs or None if steps else None,
        )
    )
    late = LateIds(trainer.strategy.accumulated_gradient)
    call.notes.update(late=late, first=FirstBatches.kept_in(call.memory(trainer)))
    yield ATTEMPT
    yield late.explain(call, trainer.model, _tokenizer(trainer), {})


@fit.also(_embeddings.loader("openrlhf"), emits=[Tokens], inner=True)
def batch_is_loaded(call: Call) -> HookBody:
    yield RUN
    if not call.outer or "late" not in call.outer.notes:
        return
    trainer, name, first = call.outer.instance, call.outer.target.class_name, call.outer.notes["first"]
    ids, dataset = _offline.ids_in(name, call.result), _training_set(trainer)
    call.outer.notes["late"].see(ids)
    if first.done or getattr(call.instance, "_dataset", None) is not dataset:
        return
    fields = _offline.read(name, trainer, call.result)
    last = first.count(len(fields.get("ids", ()))) or bool(settings.REHEARSAL_FOLDER)
    if not fields:
        return
    own_loss = _callers.first_override(trainer, ("concatenated_forward", "concatenated_inputs"), "openrlhf")
    own_rows = _callers.first_override(dataset, ("__getitem__", "get_loss_mask"), "openrlhf")
    own_collator = not _callers.defined_in(trainer.train_dataloader.collate_fn, "openrlhf")
    config, limit = (
        getattr(_embeddings.innermost(trainer.model), "generation_config", None),
        getattr(dataset, "max_length", None),
    )
    drops_padding = value(call.outer["args"], "ds.packing_samples")
    names = {"max_length": flag("data.max_len")}
    if value(call.outer["args"], "ds.lora.rank"):
        names["train_output"] = f"drop {flag('ds.lora.rank')}, or start from an instruct model"
    if own_collator:
        names["collator"] = names["mask_maker"] = "the collate_fn"
    event = Tokens(
        **fields,
        **_vocabulary.fields(_tokenizer(trainer), config),
        **_embeddings.fields(trainer.model, _tokenizer(trainer), ids, as_it_is=not own_loss and not drops_padding),
        limit=limit,
        cut=[len(row) == limit for row in fields["ids"]],
        # A row that fills the limit need not have been cut, so only the survey says so.
        cuts_are_known=True,
        masks_are_known=not own_rows and not own_collator,
        shuffled=getattr(trainer.train_dataloader.sampler, "shuffle", False) is True,
        last=last,
        names=names,
        users_code=own_loss,
    )
    call.emit(event)


def _training_set(trainer: Any) -> Any:
    return getattr(getattr(trainer, "train_dataloader", None), "dataset", None)


def _tokenizer(trainer: Any) -> Any:
    return getattr(trainer, "tokenizer", None) or getattr(_training_set(trainer), "tokenizer", None)
