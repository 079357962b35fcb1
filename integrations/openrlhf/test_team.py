"""Own rules, max_loss, the dashboard and evidence. test_rl_on_ray.py shows them in Ray's actors."""

from unittest import mock

import pytest

import rlguard
from integrations import proof, team
from integrations.openrlhf import cpu_cli
from integrations.openrlhf.ppo_ray.command import RUNS_HERE, in_one_process, rows
from integrations.openrlhf.rig import LONG, pair

pytestmark = RUNS_HERE
LOSSY = [pair(LONG), pair("Twin?", rejected=" left"), pair(LONG), *[pair()] * 7]


@pytest.fixture
def board(tmp_path):
    """The RL loop never closes its writer, and leaves the last of it to a timer."""
    from torch.utils import tensorboard

    writers, real = [], tensorboard.SummaryWriter

    def read():
        writers.pop().close()
        return team.scalars(tmp_path)

    with mock.patch.object(
        tensorboard, "SummaryWriter", lambda **options: writers.append(real(**options)) or writers[-1]
    ):
        yield {"logger__tensorboard_dir": tmp_path}, read


def test_the_documented_rules_hold_in_the_rl_loop_and_change_nothing(board):
    flags, read = board
    trained, logs = team.run(in_one_process(rows(), **flags))
    assert read()["train/rlguard/acme/high-rate"] == {1: 1, 2: 1}
    assert proof.bits(trained) == proof.bits(in_one_process(rows())())
    team.assert_fields_are_as_documented(logs, "openrlhf", "RL")
    assert [each["number"] for each in team.events(logs, "Step")] == [1, 2]
    assert [each["lr"] for each in team.events(logs, "Setup")] == [1e-2]
    assert set(team.EXAMPLES) <= set(team.report_of(logs)["own_rules"])


def test_evidence_of_a_reward_in_the_rl_loop():
    _, logs = team.run(in_one_process(rows("NaN")), plugins=None)
    (row,) = team.evidence(logs, "non-finite-reward")
    assert (row["prompt"], row["non_finite_reward"]) == ("Door 1?", "nan") and row["text"]


def test_an_offline_command(board):
    flags, read = board
    weights, logs = team.run(cpu_cli.training("dpo", LOSSY, ds__zero_stage=1, **flags), max_loss="30%")
    assert not isinstance(weights, proof.Crash), weights
    team.assert_fields_are_as_documented(logs, "openrlhf", "offline")
    assert read() == {
        f"train/rlguard/{rule}": {1: 1} for rule in ("dropped-rows", "identical-pair", "acme/system-prompt")
    }
    assert [row["source_row"] for row in team.evidence(logs, "dropped-rows")] == [0, 2]
    (twin,) = team.evidence(logs, "identical-pair")
    assert twin["source_row"] == 1 and "Twin?" in twin["text"]


def test_a_healthy_run_gets_no_new_key(board):
    flags, read = board
    team.run(cpu_cli.training("dpo", [pair()] * 4, **flags), plugins=None)
    assert read() == {}


def test_max_loss_counts_the_rules_together():
    stop, _ = team.run(cpu_cli.training("dpo", LOSSY), max_loss="25%")
    assert stop.is_a(rlguard.GuardError, "2 under dropped-rows, 1 under identical-pair"), stop
    assert stop.error.rule == "dropped-rows"
