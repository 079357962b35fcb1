"""Checks where SkyRL's trainer resumes, and mends a resume at the end of an epoch."""

from typing import Any

from rlguard.adapters import _callers
from rlguard.adapters.skyrl._layout import PACKAGES, RESUMES, both
from rlguard.adapters.torch import _files, _loader_state, _shards
from rlguard.events import Resume
from rlguard.patch.guard import ATTEMPT, Call, HookBody, Target, frame_of, guard, instance
from rlguard.rules.lifecycle import zero_steps

_LOAD = both("trainer:RayPPOTrainer.load_checkpoints")
_LOADER = "torchdata.stateful_dataloader.stateful_dataloader:StatefulDataLoader.load_state_dict"
STEP = frame_of(*_LOAD, local_names=["global_step"], rules=[zero_steps.RULE])


@guard(*_LOAD, emits=[Resume], local_names=["checkpoint_path"], run_of=instance)
def start(call: Call) -> HookBody:
    yield ATTEMPT
    trainer = call.instance
    if call.error is not None:
        folder = str(call.crash_locals().get("checkpoint_path") or "")
        if _files.listed(folder):
            call.emit(Resume(**_shards.before_loading(folder, ["trainer_state.pt"])))
        return
    step, folder = call.result[:2]
    if not step or not (last := trainer.total_training_steps):
        return
    settings, loader, state = trainer.cfg.trainer, trainer.train_dataloader, call.notes.get("state")
    # Some releases count one more step before their last save.
    is_at_the_end = step == last or (step == last + 1 and (not state or state.get("_iterator_finished")))
    was_finished = is_at_the_end and not _loader_state.has_another_batch_size(state, loader.batch_size)
    fields = {"resumed_step": step, "last_step": last, "was_finished": was_finished}
    draws_more = settings.algorithm.dynamic_sampling.type is not None
    if _counts_epochs_by_the_step(trainer) and not draws_more and not getattr(settings, "max_training_steps", None):
        plan = _loader_state.Plan(
            step,
            settings.epochs,
            len(loader.dataset),
            loader.batch_size,
            "trainer.train_batch_size",
            ends_with="epochs",
        )
        fields |= _loader_state.place(state, plan)
    call.emit(Resume(**fields, name=f"{_shards.PREFIX}{step}", names=RESUMES))
    if call.run.position.checkpoint and not _files.is_remote(folder):
        call.run.position.checkpoint = step, _shards.whole_checkpoint(str(folder))


@start.also(
    *(Target(_LOADER, framework=package) for package in PACKAGES),
    rules=[zero_steps.RULE],
    reads=["state_dict"],
    inner=True,
)
def loader_state(call: Call) -> HookBody:
    """SkyRL swallows any exception from here, which is no matter for a repair."""
    assert call.outer
    trainer, state, caller = call.outer.instance, call["state_dict"], _callers.nearest(call)
    call.outer.notes["state"] = state
    step, per_epoch = caller.f_locals.get("global_step", 0) if caller else 0, len(call.instance)
    is_at_an_end = step and _counts_epochs_by_the_step(trainer) and _loader_state.is_used_up(state, step, per_epoch)
    if is_at_an_end and step < trainer.total_training_steps:
        yield zero_steps.used_up_loader(step, per_epoch, lambda: call.with_arguments(state_dict={}))


def _counts_epochs_by_the_step(trainer: Any) -> bool:
    """The asynchronous trainer goes by the rows that it has consumed, and a loop of the user's is not known."""
    return _callers.defined_in(trainer.train, *PACKAGES) and not hasattr(trainer, "async_train_dataloader")
