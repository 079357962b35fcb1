"""Gives the Tokens of the first batches of every transformers.Trainer that learns from a dataset."""

from collections.abc import Mapping
from typing import Any

from rlguard.adapters.torch._first_batches import FirstBatches
from rlguard.adapters.transformers import _batches, _trainer
from rlguard.core import settings
from rlguard.events import Tokens
from rlguard.patch.guard import NOT_OURS, RUN, Call, HookBody, guard, instance


@guard(_trainer.TRAIN, run_of=instance)
def training(call: Call) -> HookBody:
    yield NOT_OURS if _trainer.learns_from_rewards(call.instance) else RUN


@training.also(_trainer.BATCHES, emits=[Tokens], inner=True, subclasses=True)
def batches(call: Call) -> HookBody:
    yield RUN
    trainer, drawn = call.instance, call.result[0]
    if not call.outer or trainer is not call.outer.instance:
        return
    first = FirstBatches.kept_in(call.memory(trainer))
    ends = trainer.state.global_step + 1 >= trainer.state.max_steps or bool(settings.REHEARSAL_FOLDER)
    for number, batch in enumerate(drawn, 1):
        if first.done:
            break
        reader = _batches.reader_of(trainer)
        fields = reader.fields(batch, call.run.census) if isinstance(batch, Mapping) else {}
        last = first.count(len(fields.get("ids", ()))) or (ends and number == len(drawn))
        if fields:
            call.run.emit(Tokens(**fields, last=last), _trainer.place(trainer))
        _note_what_is_unseen(call, reader, batch)
    if first.done:
        call.has_seen_enough()


def _note_what_is_unseen(call: Call, reader: _batches.Reader, batch: Any) -> None:
    coverage, cls = call.run.coverage, type(reader.trainer)
    if not isinstance(batch, Mapping):
        return
    if "shift_labels" in batch and "labels" not in batch:
        reason = "its batches have only shifted labels, as under Ulysses, so no stop token or loss mask is checked"
        coverage.cannot_watch(cls, reason, "batches")
    elif not any("input_ids" in str(key) for key in batch):
        coverage.cannot_watch(cls, "its batches hold no token ids, and no rule checks others", "batches", is_usual=True)
    elif reader.tokenizer is None and reader.predicts_the_next_token:
        reason = "it has no processing_class, so its special tokens are not checked"
        coverage.cannot_watch(cls, reason, "batches", is_usual=True)
