import pytest

from integrations import tools
from integrations.axolotl import rig


@pytest.fixture(autouse=True, scope="session")
def warmed_up():
    tools.warm_up("axolotl.cli.train", "axolotl.core.trainers.grpo.trainer", stand_ins=rig.STAND_INS)
