"""The events and fields that each of TRL's trainers must deliver."""

import pytest

from integrations import conformance
from integrations.conformance import EVERY_RL_LOOP, ONLINE, Trainer
from integrations.trl import rig
from integrations.trl.rig import PROMPTS, VERSION

STEPS = {"Step": "can_skip scaled", "Weights": "base_rate"}
TABLE = {"Dataset": "label length bad_columns"}
FILTERED = {"Dataset": "dropped"}
BATCHES = {"Tokens": "embedding_size frozen_embedding unknown_ids shuffled"}
ANSWERS = {"Tokens": "stop_ids untrained_stop_ids cut"}
PAIRS = {"Dataset": "identical"}
REFERENCE = {"ReferenceGap": "kl tokens same_weights dropout"}
GENERATION = {"Tokens": "stop_ids ignored_stop_ids cut", "Rollouts": "baseline"}
GROUPS = {"Rollouts": "all_masked hidden unscored scales_each_function"}


def offline(name, *events, stream=False, **expected):
    rows = [rig.row_for(name, "Which way" + "?" * number) for number in range(8)]
    action = rig.training(name, rig.stream(rows) if stream else rows, max_length=64, gradient_accumulation_steps=2)
    return Trainer(action, [STEPS, BATCHES, *events], **expected)


def online(name, *events, beta=0.1, **expected):
    action = rig.training(name, PROMPTS, given={"reward_funcs": rig.alternating}, beta=beta)
    return Trainer(action, [STEPS, TABLE, FILTERED, GENERATION, *events], watched=ONLINE, **expected)


TRAINERS = {
    "SFT": offline("SFT", TABLE, FILTERED, ANSWERS, {"Dataset": "cuts answers without_loss keeps_a_stop"}),
    "DPO": offline(
        "DPO", TABLE, FILTERED, ANSWERS, PAIRS, {"Dataset": "cuts answers", "Setup": "reference_model"}, REFERENCE
    ),
    "Reward": offline("Reward", TABLE, FILTERED, PAIRS, {"Setup": "reward_heads"}, lacking=("loss_mask",)),
    "KTO": offline(
        "KTO", TABLE, FILTERED if VERSION >= (1, 10) else {}, ANSWERS, {"Dataset": "cuts", "Setup": "reference_model"}
    ),
    "CPO": offline("CPO", TABLE, FILTERED, ANSWERS, PAIRS, {"Dataset": "cuts"}),
    "ORPO": offline("ORPO", TABLE, FILTERED, ANSWERS, PAIRS, {"Dataset": "cuts"}),
    "SFT on a stream": offline("SFT", ANSWERS, {"Dataset": "without_loss"}, stream=True, lacking=("dataset_size",)),
    "DPO on a stream": offline("DPO", ANSWERS, PAIRS, REFERENCE, stream=True, lacking=("dataset_size",)),
    **{name: online(name, EVERY_RL_LOOP, GROUPS, REFERENCE, beta=0.04) for name in rig.GROUP_TRAINERS},
}
if VERSION >= (0, 23):
    TRAINERS["OnlineDPO"] = online(
        "OnlineDPO", lacking=("prompt_ids", "advantages", "rewards_by_function", "reward_weights", "source_rows")
    )


@pytest.mark.parametrize("name", TRAINERS)
def test_a_healthy_run(name):
    conformance.assert_conforms("trl", TRAINERS[name])
