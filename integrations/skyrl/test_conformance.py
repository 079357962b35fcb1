"""The events and fields that SkyRL's trainer and its workers must deliver."""

import pytest

from integrations import conformance
from integrations.conformance import EVERY_RL_LOOP, ONLINE, Trainer
from integrations.skyrl import workers
from integrations.skyrl.test_steps import WITH_DISPATCH

EVENTS = {
    "Dataset": "length dropped evidence",
    "TrainingSet": "rows",
    "Rollouts": "all_masked any_advantage no_loss_tokens other_signal",
    "EngineGap": "step absolute_gap plain_sampling lagging",
    "Step": "absolute_gap",
    "Trajectories": "ids loss_mask log_probs turns tokenizer step source_rows",
    "ReferenceGap": "kl tokens same_weights",
}


def rounds_differently(output):
    """Equal log-probs would mean that the trainer has taken the engine's for its own."""
    output["rollout_logprobs"] = [[-1.001] * len(row) for row in output["response_ids"]]


def trainer(steps=2, **settings):
    return Trainer(
        workers.training(4, settings=settings, edit=lambda: rounds_differently), [EVERY_RL_LOOP, EVENTS], steps, ONLINE
    )


TRAINERS = {
    "one update for each batch": trainer(),
    "two mini-batches": trainer(4, policy_mini_batch_size=1),
    "batched generation": trainer(generator__batched=True),
}


@WITH_DISPATCH
@pytest.mark.parametrize("name", TRAINERS)
def test_a_healthy_run(name):
    conformance.assert_conforms("skyrl", TRAINERS[name])
