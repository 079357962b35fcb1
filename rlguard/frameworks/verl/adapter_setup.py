"""The Setup of verl's RL trainers: the batch arithmetic of a config that verl's own validation has accepted."""

from collections.abc import Sized
from typing import Any

from rlguard.events import Setup, TrainingSet
from rlguard.frameworks import _callers
from rlguard.frameworks.verl import _layout, _trainer
from rlguard.frameworks.verl._layout import Layout
from rlguard.rules import batch_stride
from rlguard.runtime.call import Call
from rlguard.runtime.guard import RUN, Emit, Steps, guard, instance
from rlguard.runtime.targets import Target

_REPORTS: dict[str, Any] = {"rules": [batch_stride.RULE], "emits": [Setup], "supplies": ["splits"]}


@guard(
    Target("verl.utils.config:validate_config", "0.6"),
    reads=["config", "use_reference_policy", "use_critic"],
    run_of=lambda call: call["config"],
    **_REPORTS,
)
def validated(call: Call) -> Steps:
    yield RUN
    yield from _describe(call["config"], call["use_reference_policy"], call["use_critic"])


@validated.also(
    Target("verl.trainer.ppo.ray_trainer:RayPPOTrainer._validate_config", None), run_of=instance, **_REPORTS
)
def validated_by_trainer(call: Call) -> Steps:
    yield RUN
    yield from _describe(call.instance.config, call.instance.use_reference_policy, call.instance.use_critic)


@guard(*_trainer.LOADERS, emits=[TrainingSet], run_of=instance)
def training_set(call: Call) -> Steps:
    """Before any worker has loaded a model."""
    yield RUN
    dataset = getattr(call.instance, "train_dataset", None)
    if isinstance(dataset, Sized) and _callers.has_last_word(call) and not call.instance.config.trainer.get("val_only"):
        yield Emit(TrainingSet(rows=call.row_count(dataset, len(dataset))))


def _describe(config: Any, reference: bool, critic: bool) -> Steps:
    if _trainer.setting(config, "trainer.val_only"):
        return
    layout = Layout(config, reference=bool(reference), critic=bool(critic))
    sizes = layout.sizes
    yield Emit(
        Setup(
            samples_per_row=sizes[_layout.SAMPLES],
            batch_size=sizes[_layout.MINI] * sizes[_layout.SAMPLES],
            micro_batch_size=sizes.get(_layout.MICRO),
            data_parallel_size=sizes.get(_layout.ranks("actor")),
            sizes=sizes,
            splits=layout.splits(),
            names={"batch_size": _layout.MINI},
        )
    )
    yield from layout.token_budgets()
