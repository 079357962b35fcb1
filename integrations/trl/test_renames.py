"""A name that changes in TRL or in a layer never gives `clean`, and never a wrong repair."""

import math

import pytest

from integrations import proof, renames
from integrations.trl import rig
from integrations.trl.rig import LONG, pair

SCORING = "trl.trainer.grpo_trainer:GRPOTrainer._generate_and_score_completions"
FAULTS = {
    "non-finite-reward": rig.scored(
        "GRPO", [1.0, math.inf, 0.0, 2.0, 0.0, 1.0, 2.0, 3.0], per_device_train_batch_size=8, scale_rewards=False
    ),
    "non-finite-step": rig.training("SFT", [{"text": "Go left"}] * 4, model=rig.spoiled(1)),
    "identical-pair": rig.training("DPO", [pair(rejected=" left"), pair(), pair("Door?")], **rig.ONE_EPOCH),
}


@pytest.fixture(scope="module", autouse=True)
def warmed_up():
    """Otherwise each child would load what a first run needs."""
    for action in FAULTS.values():
        action()


@proof.together_and_alone
def test_no_rename_is_clean(alone):
    renames.assert_no_rename_is_clean("trl", alone=alone)


@pytest.mark.long_tail
@pytest.mark.parametrize("rule", FAULTS)
def test_no_rename_gives_a_wrong_repair(rule):
    names = renames.names_on_the_path_of(FAULTS[rule], "trl")
    renames.assert_no_repair_is_wrong(names, FAULTS[rule], rule)


def test_a_renamed_local_that_the_repair_needs():
    rewards = renames.Name("local", SCORING, "rewards_per_func")
    assert rewards in renames.names_read_by("trl")
    renames.assert_no_repair_is_wrong([rewards], FAULTS["non-finite-reward"], "non-finite-reward")


@proof.needs(rig.VERSION >= (1, 20), "unscorable_mask")
def test_the_repair_is_right_without_unscorable_mask():
    renames.names_read_by("trl")
    action, mask = FAULTS["non-finite-reward"], renames.Name("local", SCORING, "unscorable_mask")
    right, renamed = renames.outcome_of(action), renames.outcome_of(action, renames.renaming(mask))
    assert renamed.bits == right.bits != proof.bits(action())
    assert renamed.findings == right.findings and not renamed.report["failed_guards"]


def test_only_declared_locals_matter():
    actions = [
        *FAULTS.values(),
        rig.scored("GRPO", [1.0]),
        rig.scored(rig.GROUP_TRAINERS[-1], [1.0, -math.inf, 0.0, 2.0]),
        rig.training("SFT", [rig.row_for("SFT", LONG), rig.row_for("SFT")], max_length=16),
    ]
    renames.assert_only_declared_locals_matter("trl", lambda: [proof.outcome(each) for each in actions])
