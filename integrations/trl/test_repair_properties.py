import functools
import itertools
import math

import pytest
from hypothesis import given, settings

from integrations import proof
from integrations.repair_properties import GROUP, assert_repaired, spoiled_batches
from integrations.trl import rig
from integrations.trl.rig import PROMPTS, VERSION

ESTIMATORS = [
    ("GRPO", {}),
    ("GRPO", {"scale_rewards": False}),
    *[("GRPO", {"scale_rewards": "batch"}), ("RLOO", {"beta": 0.0})] * (VERSION >= (0, 22)),
    *[("RLOO", {"beta": 0.0, "normalize_advantages": True})] * (VERSION >= (0, 22)),
    *[("GRPO", {"multi_objective_aggregation": "normalize_then_sum"})] * (VERSION >= (0, 27)),
]


@functools.cache
def trainer_for(name, **options):
    sizes = {"per_device_train_batch_size": GROUP, "num_generations": GROUP, "max_completion_length": 1}
    return rig.build(name, PROMPTS, given={"reward_funcs": [rig.alternating, rig.constant]}, **sizes, **options)


@pytest.mark.parametrize(("name", "options"), ESTIMATORS)
@pytest.mark.parametrize("examples", [10, *proof.long_tail(40)])
def test_the_repair_on_trls_own_estimators(name, options, examples):
    """NaN is left out, as to TRL it means 'no score'."""
    trainer = trainer_for(name, **options)

    def advantages(groups):
        trainer.reward_funcs[0] = rig.returning(list(itertools.chain(*groups)))
        return rig.advantages_of(trainer, GROUP * len(groups)).tolist()

    @settings(max_examples=examples)
    @given(groups=spoiled_batches(math.inf, -math.inf))
    def holds(groups):
        assert_repaired(groups, advantages)

    holds()
