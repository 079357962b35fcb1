import contextlib

import pytest

from integrations import team, tools
from integrations.unsloth import rig  # noqa: F401 (it lets Unsloth load on a CPU)


@pytest.fixture(autouse=True, scope="session")
def warmed_up():
    with contextlib.chdir(team.new_folder()):  # Unsloth writes its copies of TRL's trainers there
        tools.warm_up("integrations.unsloth.script")
