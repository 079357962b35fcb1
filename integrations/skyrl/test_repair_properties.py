import functools
import itertools
import math

import pytest
import torch
from hypothesis import given, settings

from integrations.repair_properties import GROUP, assert_repaired, spoiled_batches
from integrations.skyrl import rig

ESTIMATORS = [
    {"advantage_estimator": "grpo", "grpo_norm_by_std": True},
    {"advantage_estimator": "grpo", "grpo_norm_by_std": False},
    {"advantage_estimator": "rloo"},
    {"advantage_estimator": "reinforce++"},
    {"advantage_estimator": "gae"},
]


@functools.cache
def trainer_for(**algorithm):
    critic = {"critic__model__path": "toy"} if algorithm["advantage_estimator"] == "gae" else {}
    return rig.build(
        rig.config(n=GROUP, **{f"algorithm__{name}": value for name, value in algorithm.items()}, **critic)
    )


@pytest.mark.parametrize("algorithm", ESTIMATORS)
@settings(max_examples=40)
@given(groups=spoiled_batches(math.nan, math.inf, -math.inf))
def test_the_repair_on_skyrls_own_estimators(algorithm, groups):
    def advantages(groups):
        last = torch.tensor(list(itertools.chain(*groups)))
        ones = torch.ones(len(last), 2)
        rewards = torch.stack([torch.zeros_like(last), last], dim=1)
        batch = rig.TRAINER.TrainingInputBatch(
            {"rewards": rewards, "response_mask": ones, "loss_mask": ones.clone(), "values": ones / 4}
        )
        batch.metadata = {"uids": [str(row // GROUP) for row in range(len(last))], "avg_response_length": 2}
        return trainer_for(**algorithm).compute_advantages_and_returns(batch)["advantages"][:, 0].tolist()

    assert_repaired(groups, advantages)
