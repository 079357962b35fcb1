"""An actor's class as Ray sends it to a worker."""

import pytest
from ray import cloudpickle

import rlguard
from integrations import proof

WITHOUT_RLGUARD = """
import pickle, sys
import integrations.openrlhf
sys.modules["rlguard"] = None
print(pickle.loads(open(sys.argv[1], "rb").read()).save_model.__name__)
"""


@pytest.mark.processes
def test_a_worker_that_lacks_rlguard_still_loads_the_actor(tmp_path):
    from openrlhf.trainer.ray.ppo_actor import PolicyModelActor

    rlguard.install()
    (tmp_path / "actor").write_bytes(cloudpickle.dumps(PolicyModelActor.__ray_metadata__.modified_class))
    rlguard.uninstall()
    done = proof.python("-c", WITHOUT_RLGUARD, tmp_path / "actor")
    assert done.stdout.split()[-1:] == ["save_model"], done.stderr
    assert "PolicyModelActor.save_model runs unguarded in this worker" in done.stderr
