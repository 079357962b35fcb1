"""A name that changes in verl or in a layer never gives `clean`, and never a wrong repair."""

import pytest

from integrations import proof, renames
from integrations.verl.test_conformance import HAS_A_WORKER, WITH_A_NAN_REWARD


@pytest.fixture(scope="module", autouse=True)
def warmed_up():
    """Otherwise each child would make the model again."""
    proof.model_folder()


@proof.together_and_alone
def test_no_rename_is_clean(alone):
    renames.assert_no_rename_is_clean("verl", alone=alone)


@HAS_A_WORKER
@pytest.mark.long_tail
def test_no_rename_gives_a_wrong_repair(monkeypatch):
    monkeypatch.setattr("torch.distributed.get_rank", lambda: 0)  # verl 0.5 prints it when it skips a step
    WITH_A_NAN_REWARD()
    names = renames.names_on_the_path_of(WITH_A_NAN_REWARD, "verl")
    renames.assert_no_repair_is_wrong(names, WITH_A_NAN_REWARD, "non-finite-reward")


@HAS_A_WORKER
def test_only_declared_locals_matter():
    renames.assert_only_declared_locals_matter("verl", WITH_A_NAN_REWARD)
