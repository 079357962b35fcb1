"""A name that changes in SkyRL or in a layer never gives `clean`, and never a wrong repair."""

import math

import pytest

from integrations import proof, renames
from integrations.skyrl import rig, workers
from integrations.skyrl.test_rewards import first_is
from integrations.skyrl.test_steps import WITH_DISPATCH

FAULTS = {
    "non-finite-reward": rig.training(rows=2, score=first_is(math.nan)),
    "non-finite-step": workers.training(4, bad=[1]),
}


@pytest.fixture(scope="module", autouse=True)
def warmed_up():
    """Otherwise each child would make the model again, and the workers' module would not import."""
    proof.model_folder()
    if not rig.LEGACY:
        workers.strategy_class()


@proof.together_and_alone
def test_no_rename_is_clean(alone):
    renames.assert_no_rename_is_clean(rig.PACKAGE, alone=alone)


@pytest.mark.long_tail
@pytest.mark.parametrize("rule", ["non-finite-reward", pytest.param("non-finite-step", marks=WITH_DISPATCH)])
def test_no_rename_gives_a_wrong_repair(rule):
    names = renames.names_on_the_path_of(FAULTS[rule], rig.PACKAGE)
    renames.assert_no_repair_is_wrong(names, FAULTS[rule], rule)


@WITH_DISPATCH
def test_a_bad_step_does_not_pass_as_clean_when_the_models_role_is_renamed():
    role = renames.Name("parameter", "skyrl.train.trainer:RayPPOTrainer._execute_training_step", "model")
    assert role in renames.names_read_by(rig.PACKAGE)
    action = FAULTS["non-finite-step"]
    renamed = renames.outcome_of(action, renames.renaming(role))
    assert renamed.report["verdict"] == "partly-guarded" and renamed.bits == proof.bits(action())
    assert "has no parameter model" in renamed.report["failed_guards"][role.path]
    assert ("steps",) in [each["parts"] for each in renamed.report["unwatched"]]


@WITH_DISPATCH
def test_only_declared_locals_matter():
    renames.assert_only_declared_locals_matter(rig.PACKAGE, lambda: [action() for action in FAULTS.values()])
