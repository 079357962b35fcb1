"""Notes the parts of each run of a transformers.Trainer, whatever its kind, and gives its Setup."""

from collections.abc import Sized
from typing import Any

from rlguard.adapters.torch import _models
from rlguard.adapters.transformers import _heads, _origin, _tools, _trainer
from rlguard.events import Head, Part, Setup
from rlguard.patch.guard import NOT_OURS, RUN, Call, HookBody, guard, instance

_NAMES = {
    "no_reference": "give no ref_model: TRL then switches the adapter off for the reference",
    "train_head": 'set task_type="SEQ_CLS" in the LoraConfig',
}


@guard(_trainer.TRAIN, subclasses=True)
def training(call: Call) -> None:
    _begin(call, call.instance)


@training.also("transformers.trainer:Trainer.__init__", subclasses=True, run_of=instance)
def building(call: Call) -> None:
    """A constructor may have findings about rows, which must not give a tool's numbers for the user's."""
    if _tools.of(call.instance).prepares_rows:
        call.run.census.can_count = call.run.census.has_the_users_numbers = False


@training.also(_trainer.BEGINS)
def own_loop(call: Call) -> None:
    if (trainer := _trainer.of_callbacks(call)) is not None:
        _begin(call, trainer)


def _begin(call: Call, trainer: Any) -> None:
    online: tuple[Part, ...] = ("generation", "rewards") if _trainer.learns_from_rewards(trainer) else ()
    # A stream has no rows to look at beforehand, so only its batches show them.
    table: tuple[Part, ...] = ("datasets",) if isinstance(getattr(trainer, "train_dataset", None), Sized) else ()
    call.begins(trainer, *table, "batches", "steps", in_this_process=True)
    # AsyncGRPO scores in a loop of its own.
    call.begins(trainer, *online, in_this_process="async-grpo" not in _origin.kinds(type(trainer)))
    if (tool := _tools.of(trainer)).prepares_rows:
        reason = f"{tool.name} prepares the rows itself, so those that it drops or cuts are not counted"
        call.run_of(trainer).coverage.cannot_watch(type(trainer), reason, "datasets", is_usual=True)


@guard(_trainer.BEGINS, emits=[Setup], run_of=_trainer.of_callbacks)
def training_begins(call: Call) -> HookBody:
    trainer = _trainer.of_callbacks(call)
    if not hasattr(trainer, "accelerator"):
        yield NOT_OURS
    yield RUN  # a callback may unfreeze something
    args, dataset, ranks = trainer.args, trainer.train_dataset, trainer.accelerator.num_processes
    # Log-probs that are worked out beforehand need no copy of the model.
    unused = any(getattr(args, name, False) for name in ("precompute_ref_log_probs", "reference_free"))
    call.emit(
        Setup(
            **_models.fields(trainer.model, trainer.optimizer, None if unused else getattr(trainer, "ref_model", None)),
            reward_models=_reward_models(trainer),
            reward_heads=lambda: _reward_heads(call, trainer),
            tokenizer=_trainer.processor_of(trainer),
            dataset_size=lambda: _origin.rows_in(trainer.train_dataset),
            rows=lambda: call.run.census.count(len(dataset) if isinstance(dataset, Sized) else None),
            steps=trainer.state.max_steps or None,
            samples_per_row=getattr(trainer, "num_generations", 1),
            batch_size=args.per_device_train_batch_size * args.gradient_accumulation_steps * ranks,
            micro_batch_size=args.per_device_train_batch_size,
            data_parallel_size=ranks,
            names=_names(trainer),
            users_code=lambda: (
                _origin.own_callback(trainer, "on_epoch_begin", "on_step_begin", "on_step_end")
                or _origin.users_code(trainer, "training_step")
            ),
        )
    )


@training_begins.also(*_heads.loaders("transformers"), reads=["model"])
def model_is_loaded(call: Call) -> HookBody:
    yield RUN
    _heads.note_loading(call)


def _names(trainer: Any) -> dict[str, str]:
    tool = _tools.of(trainer)
    return (_NAMES if _origin.is_trl(trainer) and not tool.prepares_rows else {}) | dict(tool.names)


def _reward_models(trainer: Any) -> list[Any]:
    from torch.nn import Module

    scorers = [*getattr(trainer, "reward_funcs", ()), getattr(trainer, "reward_model", None)]
    return [each for each in scorers if isinstance(each, Module)]


def _reward_heads(call: Call, trainer: Any) -> list[Head]:
    """With a loss or a scoring method of the user's, several outputs may have a meaning."""
    scorers = _reward_models(trainer) if _origin.is_stock(trainer, "_calculate_rewards") else []
    heads = [_heads.describe(call, each, in_training=False) for each in scorers if _is_used_as_it_is(each)]
    if "reward-trainer" in _origin.kinds(type(trainer)) and not _origin.users_code(trainer, *_origin.LOSS):
        heads.append(_heads.describe(call, trainer.model, in_training=True))
    return [head for head in heads if head]


def _is_used_as_it_is(model: Any) -> bool:
    """A module of the user's around a classifier may pick its outputs."""
    return type(model).__module__.startswith(("transformers", "peft", "deepspeed", "torch"))
