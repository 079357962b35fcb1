"""A name that changes in OpenRLHF or in a layer never gives `clean`, and never a wrong repair.

Nothing trains in the test's own process, because a forked child could not use the process group that it would leave.
"""

import pytest

from integrations import proof, renames, unstable
from integrations.openrlhf.cpu_cli import training
from integrations.openrlhf.ppo_ray.command import RUNS_HERE, in_one_process, rows
from integrations.openrlhf.rig import pair

FAULTS = {
    "non-finite-reward": in_one_process(rows("NaN", size=4)),
    "non-finite-step": unstable.during(training("dpo", [pair(f"Door {number}?") for number in range(8)]), 1),
}


@pytest.fixture(scope="module", autouse=True)
def warmed_up():
    """Otherwise each child would make the model again."""
    proof.model_folder()


@proof.together_and_alone
def test_no_rename_is_clean(alone):
    renames.assert_no_rename_is_clean("openrlhf", alone=alone)


@RUNS_HERE
@pytest.mark.long_tail
@pytest.mark.parametrize("rule", FAULTS)
def test_no_rename_gives_a_wrong_repair(rule):
    names = renames.names_on_the_path_of(FAULTS[rule], "openrlhf")
    renames.assert_no_repair_is_wrong(names, FAULTS[rule], rule)


@RUNS_HERE
def test_only_declared_locals_matter():
    renames.assert_only_declared_locals_matter("openrlhf", FAULTS["non-finite-reward"])
