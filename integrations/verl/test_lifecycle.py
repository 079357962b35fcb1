"""Stalls, failed allocations and endings in verl: in one process, and in its real commands."""

import pytest
from verl.trainer.ppo import ray_trainer

from integrations import mishaps, proof
from integrations.lifecycle import ending_of, pause, prove_a_shortage, prove_a_stall
from integrations.verl import test_sft_command
from integrations.verl.main_ppo import command
from integrations.verl.rig import VERSION
from integrations.verl.test_conformance import SmallTrainer
from integrations.verl.test_main_ppo import NO_VALIDATION, TRAINERS, TWO_RANKS

pytestmark = proof.needs(VERSION >= (0, 5), "marked_timer")
STOPS = {"guarded": True, "rules": "stalled=raise", "variables": {"RLGUARD_STALL_AFTER": "30s"}, "timeout": 400}


def whole_command(test):
    needs = proof.needs(VERSION >= (0, 9), "platform registry, through which a CPU stands in")
    return pytest.mark.processes(pytest.mark.long_tail(needs(test)))


def timed(timer, mishap):
    """A recipe's loop on verl's trainer and timers, with the mishap under that timer in its third step."""

    class Recipe(SmallTrainer):
        def init_workers(self):
            """It has none."""

        def _validate(self):
            return {}

        def _save_checkpoint(self):
            """It has nothing to save."""

        def fit(self):
            self.global_steps = 1
            self._validate()
            for _ in (batch for _ in range(2) for batch in self.train_dataloader):
                for name in ("step", "gen", "reward", "old_log_prob", "update_actor", "save_checkpoint"):
                    with ray_trainer.marked_timer(name, {}):
                        (name, self.global_steps) == (timer, 3) and mishap()
                        name == "save_checkpoint" and self._save_checkpoint()
                self.global_steps += 1

    def action():
        trainer = Recipe()
        trainer.total_training_steps = 4
        return trainer.init_workers(), trainer.fit()

    return action


@pytest.mark.parametrize(
    ("timer", "phase"), [("gen", "generating"), ("reward", "scoring"), ("update_actor", "updating")]
)
def test_a_phase_that_waits(clock, timer, phase):
    prove_a_stall(timed(timer, pause(clock)), f"step 3 of 4, while {phase}", "in wait_for_the_server")


def test_an_allocation_names_the_setting_of_its_phase():
    prove_a_shortage(
        timed("old_log_prob", mishaps.allocate), "step 3 of 4", "rollout.log_prob_micro_batch_size_per_gpu"
    )


def test_the_endings():
    crashed, finished = ending_of(timed("save_checkpoint", mishaps.crash)), ending_of(timed("", None))
    assert (crashed["step"], crashed["phase"], crashed["checkpoint"][-13:]) == (3, "saving", "global_step_2")
    assert finished["text"] == "the job finished after step 4 of 4"


@whole_command
@pytest.mark.parametrize(
    ("trainer", "fault", "place"),
    [("V1", "one lost", "agent worker is at verl/"), ("older", "one hang", "reward worker is at reward.py:")],
)
def test_one_rollout_never_comes_back(trainer, fault, place):
    settings = NO_VALIDATION | TRAINERS[trainer] | {"trainer.save_freq": 1}
    job = command.run(["none", fault, "none"], settings=settings, **STOPS)
    rollout = "1 rollout is outstanding, of dataset row 5"
    job.assert_stopped_by("stalled", "step 2 of 3, while generating", place, rollout)
    assert job.ending["checkpoint"].endswith("global_step_1") and len(job.findings("stalled")) == 1


@whole_command
def test_one_worker_hangs_and_the_other_waits():
    options = STOPS | {"variables": STOPS["variables"] | {mishaps.VARIABLE: "1:3:hang"}}
    job = command.run(["none"] * 2, settings=NO_VALIDATION | TWO_RANKS, **options)
    job.assert_stopped_by(
        "stalled", "step 2 of 2, while updating", "wait for rank 1 of the training workers", "in hang"
    )


@whole_command
def test_a_workers_allocation():
    job = command.run(["none"] * 2, guarded=True, settings=NO_VALIDATION, variables={mishaps.VARIABLE: "0:6:allocate"})
    (message,) = job.messages("out-of-memory")
    assert "step 2 of 2, while updating; the training worker" in message and "the largest that fitted" in message
    assert "ppo_micro_batch_size_per_gpu" in message and "RuntimeError at mishaps.py:" in job.ending["text"]


@whole_command
def test_a_supervised_run_that_is_killed():
    more = {mishaps.VARIABLE: "0:3:die"}
    job = test_sft_command.sft(test_sft_command.HEALTHY, guarded=True, more=more, trainer__save_freq=2)
    assert job.ending["text"].startswith("the job ended without notice in step 3 of 4, while updating")
    assert job.ending["checkpoint"].endswith("global_step_2")
