"""The adapter in verl's real command. A job takes a minute or two, so each holds several cases."""

import functools
import re

import pytest

from integrations.proof import needs
from integrations.verl.main_ppo import command
from integrations.verl.rig import VERSION

pytestmark = [pytest.mark.processes, needs(VERSION >= (0, 9), "platform registry, through which a CPU stands in")]

TRAINERS = {"V1": {}, "older": {"trainer.use_v1": False}}
HEALTHY = ["none", "none"]
LEARNING = ("actor/grad_norm", "actor/pg_loss", "actor/entropy", "critic/score/mean", "critic/advantages/max")


@functools.cache
def unguarded(trainer):
    job = command.run([*HEALTHY, "one NaN"], guarded=False, settings=TRAINERS[trainer])
    assert job.done.returncode == 0, job.output
    return job


def assert_healthy_steps_match(job, trainer):
    """Up to rounding: the order of a batch's rows, and so of every sum, depends on timing in any two runs."""
    for step in (1, 2):
        bare, guarded = ({name: each.steps[step][name] for name in LEARNING} for each in (unguarded(trainer), job))
        assert bare["actor/grad_norm"] > 0
        assert guarded == pytest.approx(bare, rel=1e-4, abs=1e-6)


def assert_nan_in_step_3_is_repaired(job, trainer):
    assert unguarded(trainer).steps[3]["actor/grad_norm"] is None
    assert job.steps[3]["actor/grad_norm"] > 0
    message = job.messages("non-finite-reward")[0]
    assert "1 of 16 rewards" in message and "gave 1 group (4 rows) no advantage" in message
    assert re.search(r"step 3; batch row \d+; dataset row 9 ", message), message


def test_a_healthy_run_is_quiet_and_its_rewards_were_watched():
    job = command.run(HEALTHY, guarded=True)
    assert job.done.returncode == 0, job.output
    assert_healthy_steps_match(job, "V1")
    assert not re.search(r"rlguard[:\[]", job.output), job.output
    assert job.report["verdict"] == "clean"
    assert "rewards" in job.report["watched"]


def test_faults_under_the_v1_trainer():
    job = command.run([*HEALTHY, "one NaN", "one None", *["NaN everywhere"] * 6], guarded=True)
    assert_healthy_steps_match(job, "V1")
    assert_nan_in_step_3_is_repaired(job, "V1")

    (swallowed,) = job.messages("malformed-reward")
    assert "swallowed by verl's rollout worker" in swallowed and "stopped the run" not in swallowed
    assert job.steps[4]["actor/grad_norm"] > 0

    stop = job.messages("non-finite-reward")[-1]
    assert "5 steps in a row" in stop and "stopped the run" in stop
    assert job.done.returncode != 0 and max(job.steps) == 8
    assert [each["rule"] for each in job.report["rules"]] == ["non-finite-reward", "malformed-reward"]


def test_faults_under_the_older_trainer():
    job = command.run([*HEALTHY, "one NaN", "one None", "none"], guarded=True, settings=TRAINERS["older"])
    assert_healthy_steps_match(job, "older")
    assert_nan_in_step_3_is_repaired(job, "older")
    (stop,) = job.messages("malformed-reward")
    assert "stopped the run" in stop
    assert job.done.returncode != 0 and max(job.steps) == 3
    assert [each["rule"] for each in job.report["rules"]] == ["non-finite-reward", "malformed-reward"]


def test_a_job_in_which_every_guard_has_a_bug():
    job = command.run(HEALTHY, guarded=True, modules=[f"{command.__package__}.broken_guards"], bugs=True)
    assert job.done.returncode == 0, job.output
    assert_healthy_steps_match(job, "V1")
    assert job.report["verdict"] == "partly-guarded"
    assert "verl.trainer.ppo.ray_trainer:compute_advantage" in job.report["failed_guards"]
