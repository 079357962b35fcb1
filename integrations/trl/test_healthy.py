import pytest

from integrations import proof
from integrations.trl import rig


def test_every_guard_attaches():
    proof.assert_every_guard_attaches("trl")


@pytest.mark.processes
def test_loader_workers_share_one_record_file(tmp_path):
    settings = {"dataloader_num_workers": 2, "max_steps": -1, "num_train_epochs": 3}
    proof.guarded(rig.training("DPO", [rig.pair()] * 4, **settings), log_dir=tmp_path)
    assert len(list(tmp_path.iterdir())) == 2
