import pytest

from integrations import proof
from integrations.proof import untouched
from integrations.trl import rig
from integrations.trl.rig import PROMPTS, VERSION, training


def test_every_guard_attaches():
    proof.assert_every_guard_attaches("trl")


@pytest.mark.parametrize("name", ["SFT", "DPO", "Reward", "KTO", "CPO", "ORPO"])
def test_offline_trainers(name):
    rows = [rig.row_for(name, "Which way" + "?" * number) for number in range(4)]
    assert untouched(training(name, rows, max_length=64)).moved


@pytest.mark.parametrize("name", [*rig.GROUP_TRAINERS, *["OnlineDPO"] * (VERSION >= (0, 23))])
def test_online_trainers(name):
    assert untouched(training(name, PROMPTS, given={"reward_funcs": rig.alternating})).moved


@pytest.mark.parametrize("name", ["SFT", "DPO"])
def test_streams(name):
    rows = [rig.row_for(name, "Which way" + "?" * number) for number in range(6)]
    assert untouched(training(name, rig.stream(rows), max_length=64)).moved


@pytest.mark.processes
def test_loader_workers_share_one_record_file(tmp_path):
    settings = {"dataloader_num_workers": 2, "max_steps": -1, "num_train_epochs": 3}
    proof.guarded(rig.training("DPO", [rig.pair()] * 4, **settings), log_dir=tmp_path)
    assert len(list(tmp_path.iterdir())) == 2
