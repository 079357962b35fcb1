"""Notes the parts of each run of verl's, and gives the batch arithmetic of a config that verl has accepted."""

from collections.abc import Sized
from typing import Any

from rlguard.adapters import _callers
from rlguard.adapters.verl import _layout, _sft, _trainer
from rlguard.adapters.verl._layout import Layout
from rlguard.events import Setup, TrainingSet
from rlguard.patch.guard import RUN, Call, HookBody, Target, guard, instance
from rlguard.rules.data import batch_stride

_REPORTS: dict[str, Any] = {"rules": [batch_stride.RULE], "emits": [Setup]}


@guard("verl.utils.tracking:Tracking.__init__")
def training_begins(call: Call) -> None:
    trainer = _callers.nearest_self(call)
    if _sft.is_trainer(trainer):
        call.begins(trainer, "datasets", "batches", "steps")
    elif trainer is not None and not _trainer.setting(trainer, "config.trainer.val_only"):
        call.begins(trainer, "datasets", "batches", "generation", "rewards", "steps")


@guard(
    Target("verl.utils.config:validate_config", "0.6"),
    reads=["config", "use_reference_policy", "use_critic"],
    run_of=lambda call: call["config"],
    **_REPORTS,
)
def validated(call: Call) -> HookBody:
    yield RUN
    yield from _describe(call, call["config"], call["use_reference_policy"], call["use_critic"])


@validated.also(
    Target("verl.trainer.ppo.ray_trainer:RayPPOTrainer._validate_config", through="0.5.0"), run_of=instance, **_REPORTS
)
def validated_by_trainer(call: Call) -> HookBody:
    yield RUN
    yield from _describe(call, call.instance.config, call.instance.use_reference_policy, call.instance.use_critic)


@guard(*_trainer.LOADERS, emits=[TrainingSet], run_of=instance)
def training_set(call: Call) -> HookBody:
    """Give the rows before any worker has loaded a model, so that `max_loss` stops the run early."""
    yield RUN
    dataset = getattr(call.instance, "train_dataset", None)
    if isinstance(dataset, Sized) and _callers.has_last_word(call) and not call.instance.config.trainer.get("val_only"):
        call.emit(TrainingSet(rows=call.run_of(dataset).census.count(len(dataset))))


def _describe(call: Call, config: Any, reference: bool, critic: bool) -> HookBody:
    if _trainer.setting(config, "trainer.val_only"):
        return
    layout = Layout(config, reference=bool(reference), critic=bool(critic))
    sizes = layout.sizes
    call.emit(
        Setup(
            samples_per_row=sizes[_layout.SAMPLES],
            batch_size=sizes[_layout.MINI] * sizes[_layout.SAMPLES],
            micro_batch_size=sizes.get(_layout.MICRO),
            data_parallel_size=sizes.get(_layout.ranks("actor")),
            sizes=sizes,
            divisions=layout.divisions(),
            names={"batch_size": _layout.MINI},
        )
    )
    yield from layout.token_budgets()
