"""max_loss, the dashboard and evidence. test_main_ppo.py shows them, and own rules, in the whole command."""

import math

import pytest
from verl.trainer.ppo import ray_trainer
from verl.utils.tracking import Tracking

import rlguard
from integrations import proof, team
from integrations.verl import rig
from integrations.verl.rig import VERSION
from integrations.verl.test_datasets import LONG, SHORT, trainer_without_workers


@pytest.mark.parametrize("v1", [False, *[True] * (VERSION >= (0, 9))])
def test_max_loss_stops_the_run_before_a_worker_starts(v1):
    files = f"data.train_files={rig.parquet([SHORT, LONG, *[SHORT] * 7, LONG])}"

    def load():
        if not v1:
            trainer = trainer_without_workers(
                ray_trainer.RayPPOTrainer, 4, files, "data.max_prompt_length=64", "data.filter_overlong_prompts=true"
            )
            return trainer._create_dataloader(None, None, None, None)
        from verl.trainer.ppo.v1.trainer_base import PPOTrainer

        trainer = trainer_without_workers(
            PPOTrainer, 4, files, "data.max_prompt_length=64", "data.filter_overlong_prompts=true"
        )
        trainer.trainer_mode, trainer.parameter_sync_step = "sync", 1
        return trainer._init_dataloader()

    stop, logs = team.run(load, max_loss="19%")
    assert stop.is_a(rlguard.GuardError, "2 of 10 training rows") and stop.error.rule == "dropped-rows", stop
    saved = team.evidence(logs, "dropped-rows")
    assert [row["source_row"] for row in saved] == [1, 9] and all("word word" in row["text"] for row in saved)
    assert team.run(load, max_loss="20%")[0] is None


def test_counts_reach_tensorboard_and_a_healthy_run_has_none(monkeypatch):
    def logged(*batches):
        monkeypatch.setenv("TENSORBOARD_DIR", str(folder := team.new_folder()))
        tracking, metrics = Tracking("project", "run", "tensorboard"), {"loss": 1.0}
        for step, scores in enumerate(batches, 1):
            rig.advantages(rig.rollouts(scores, "aabb"))
            tracking.log(metrics, step)
        assert metrics == {"loss": 1.0}
        tracking.logger.pop("tensorboard").finish()
        return team.scalars(folder)

    sound, spoiled = [0.0, 1.0, 0.0, 1.0], [0.0, 1.0, 0.0, math.nan]
    scalars, logs = team.run(lambda: logged(sound, spoiled, spoiled), plugins=None)
    assert scalars == {"rlguard/non-finite-reward": {2: 1, 3: 2}}
    assert [(row["group"], row["non_finite_reward"]) for row in team.evidence(logs, "non-finite-reward")] == [
        ("b", "nan")
    ] * 2
    assert team.run(lambda: logged(sound), plugins=None)[0] == {}
    assert proof.outcome(lambda: logged(spoiled)) == {}


def test_the_curves_take_the_workers_gpu_memory_from_the_logs(tmp_path):
    def log():
        with rlguard.Run():
            Tracking("project", "run", "console").log({"actor/perf/max_memory_allocated_gb": 1.5}, 1)

    proof.guarded(log, log_dir=tmp_path)
    assert proof.curves_in(tmp_path)["GPU memory"] == {1: 1.5 * 2**30}
