import pytest

from integrations import tools
from integrations.llamafactory import rig


@pytest.fixture(autouse=True, scope="session")
def warmed_up():
    tools.warm_up("llamafactory.train.tuner", "llamafactory.train.dpo.trainer", stand_ins=rig.STAND_INS)
