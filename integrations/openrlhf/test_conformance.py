"""The events and fields that each of OpenRLHF's commands must deliver."""

import functools

import pytest

from integrations import conformance
from integrations.conformance import EVERY_RL_LOOP, OFFLINE, ONLINE
from integrations.openrlhf.cpu_cli import training
from integrations.openrlhf.ppo_ray.command import HAS_EXECUTORS, RUNS_HERE, in_one_process, rows
from integrations.openrlhf.rig import pair

ROWS = {"Dataset": "label length dropped bad_columns cuts", "Step": "can_skip scaled", "Checkpoint": "trained missing"}
BATCHES = {"Tokens": "embedding_size frozen_embedding unknown_ids shuffled"}
ANSWERS = {"Dataset": "answers", "Tokens": "stop_ids untrained_stop_ids cut"}
PAIRS = {"Dataset": "identical"}
RL_LOOP = {"Setup": "sizes divisions", "Tokens": "cut", "Rollouts": "any_advantage no_loss_tokens other_signal"}
REFERENCE = {"Setup": "reference_model", "ReferenceGap": "kl tokens same_weights dropout"}
EPISODES = {"Trajectories": "ids loss_mask turns tokenizer"} if HAS_EXECUTORS else {}

Trainer = functools.partial(conformance.Trainer, watched=(*OFFLINE, "checkpoints"))


def offline(command, row, batch=4, **flags):
    """Two steps of two micro-batches each."""
    sizes = {"train__batch_size": batch, "train__micro_batch_size": batch // 2}
    return training(command, [row] * 2 * batch, ds__zero_stage=1, **sizes, **flags)


TRAINERS = {
    "train_sft": Trainer(
        offline("sft", {"input": "Door?", "output": " left"}, data__output_key="output"),
        [ROWS, BATCHES, ANSWERS, {"Dataset": "without_loss"}],
    ),
    "train_dpo": Trainer(offline("dpo", pair()), [ROWS, BATCHES, ANSWERS, PAIRS, REFERENCE]),
    # It holds 1% of the rows out, and crashes if that is none.
    "train_rm": Trainer(offline("rm", pair(), batch=50), [ROWS, BATCHES, PAIRS], lacking=("loss_mask",)),
    "train_ppo_ray": Trainer(
        in_one_process(rows()),
        [ROWS, EVERY_RL_LOOP, RL_LOOP, EPISODES, {"Plugged": "given reached"}],
        watched=(*ONLINE, "checkpoints"),
    ),
}


@RUNS_HERE
@pytest.mark.parametrize("name", TRAINERS)
def test_a_healthy_run(name):
    conformance.assert_conforms("openrlhf", TRAINERS[name])
