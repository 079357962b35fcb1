"""SkyRL's real loop saves and resumes, through its own FSDP strategy on a model that is not sharded."""

import contextlib
import functools
import math
import os
import shutil
import tempfile
from typing import NamedTuple
from unittest import mock

import pytest
import torch

from integrations import proof, spoiling
from integrations.proof import prove, untouched
from integrations.skyrl import rig, workers

pytestmark = proof.needs(not rig.LEGACY, "dispatcher that can be stood in for")

EXPORTS = rig.VERSION >= (0, 3)


class Trained(NamedTuple):
    steps: int
    rate: float
    kept: list
    prompts: list


@contextlib.contextmanager
def on_one_cpu():
    with (
        mock.patch.multiple(torch.distributed, barrier=mock.DEFAULT, get_rank=lambda *_: 0),
        mock.patch.object(torch.cuda, "synchronize"),
        mock.patch.object(rig.TRAINER, "run_on_each_node"),
        contextlib.redirect_stdout(None),
    ):
        yield


def train(folder, *, rows=6, rate=0.01, torn=(), good_steps=math.inf, **settings):
    def score(row, attempt):
        return float(attempt % 2 and trainer.global_step <= good_steps)

    config = rig.config(**{"epochs": 2, "ckpt_interval": 1, "ckpt_path": folder} | settings)
    trainer = rig.build(config, rows=rows, score=score)
    worker = workers.Worker(trainer.cfg.trainer, rate=rate)
    strategy, scheduler = worker.strategy, torch.optim.lr_scheduler.LinearLR(worker.optimizer)
    strategy.world_size, parts = 1, {"optimizer": worker.optimizer, "scheduler": scheduler}
    dispatch, note_batch = trainer.dispatch, trainer.train_critic_and_policy
    trainer.train_critic_and_policy = lambda batch: worker.backward() or (worker.step() and note_batch(batch))
    dispatch.get_node_ids = list
    dispatch.save_checkpoint = lambda _, path, *__: strategy.save_checkpoint(worker.model, path, 0, **parts)
    dispatch.load_checkpoint = lambda _, path, **options: strategy.load_checkpoint(
        worker.model, path, **parts, **options
    )
    with on_one_cpu(), spoiling.torn_on_writing(*torn):
        batches = rig.finish(trainer)
    prompts = [tuple(row[:-3].tolist()) for batch in batches for row in batch["sequences"][::2]]
    return Trained(len(batches), scheduler.base_lrs[0], spoiling.kept_in(folder), prompts)


def training(**options):
    return lambda: train(tempfile.mkdtemp(dir=proof.SCRATCH.name), **options)


@functools.cache
def first_run():
    folder = tempfile.mkdtemp(dir=proof.SCRATCH.name)
    return folder, train(folder)


def resuming(step, spoil=None, **options):
    source = first_run()[0]

    def action():
        folder = shutil.copytree(source, tempfile.mkdtemp(dir=proof.SCRATCH.name), dirs_exist_ok=True)
        if spoil:
            spoil(f"{folder}/global_step_{step}")
        settings = {"resume_mode": "from_path", "resume_path": f"{folder}/global_step_{step}"}
        return train(folder, **settings | options)

    return action


def test_sound_saves_are_quiet_and_named_in_the_summary():
    assert untouched(training(epochs=1, max_ckpts_to_keep=1)).steps == 3
    assert "holds all 11 trained tensors" in proof.summary(training(epochs=1))


def test_rotation_spares_the_last_sound_checkpoint():
    action = training(epochs=1, max_ckpts_to_keep=1, torn=["global_step_[2-9]/policy/model_*"])
    shown = prove(action, "bad-checkpoint", "fix", "global_step_2 is torn", "spares global_step_1")
    assert len(shown.bare.kept) == 1 and shown.result.kept == ["global_step_1", *shown.bare.kept]


def test_rotation_spares_the_checkpoint_from_before_a_collapse():
    action = training(rows=40, good_steps=7, epochs=1, ckpt_interval=6, max_ckpts_to_keep=2)
    shown = prove(action, "collapse", "fix", "began at step 8", "spares global_step_6")
    assert len(shown.bare.kept) == 2 and set(shown.result.kept) == {"global_step_6", *shown.bare.kept}


def test_the_curves():
    proof.guarded(training(epochs=1), log_dir=(logs := tempfile.mkdtemp(dir=proof.SCRATCH.name)))
    curves = proof.curves_in(logs)
    assert curves["reward"] == dict.fromkeys([1, 2, 3], 0.5) and curves["length"] == dict.fromkeys([1, 2, 3], 3)
    assert all(curves[name].keys() >= {1, 2, 3} for name in ("step time", "saved"))


def export():
    worker, folder = workers.Worker(rig.config().trainer), tempfile.mkdtemp(dir=proof.SCRATCH.name)
    with on_one_cpu():
        worker.strategy.save_hf_model(worker.model, f"{folder}/global_step_1/policy")
    return sorted(os.listdir(f"{folder}/global_step_1/policy"))


@proof.needs(EXPORTS, "export of a model that is not sharded")
def test_an_export():
    assert "model.safetensors" in untouched(export)
    assert "the export global_step_1 holds all 11 trained tensors" in proof.summary(export)


@proof.needs(EXPORTS, "export of a model that is not sharded")
def test_an_export_that_rlguard_cannot_read_is_named():
    with spoiling.exports_as_a_pickle():
        assert "the saved model is not compared with the trained one" in proof.summary(export)


def test_a_save_that_rlguard_cannot_read_is_named():
    def action():
        trainer = rig.build(rig.config(ckpt_interval=1, ckpt_path=tempfile.mkdtemp(dir=proof.SCRATCH.name)))
        trainer.dispatch.save_checkpoint = trainer.dispatch.get_node_ids = lambda *_: []
        with on_one_cpu():
            return rig.finish(trainer)

    assert "rlguard has not read what it saves" in proof.summary(action)


@pytest.mark.parametrize(("step", "epochs", "steps"), [(2, 2, 4), (6, 2, 0), *proof.long_tail((4, 3, 5))])
def test_a_continuation_a_finished_job_and_more_epochs_are_quiet(step, epochs, steps):
    assert untouched(resuming(step, epochs=epochs)).steps == steps


@pytest.mark.parametrize("epochs", [2, 3])
def test_the_last_save_of_a_finished_job(epochs):
    run = proof.guarded(resuming(6, epochs=epochs, resume_mode="latest"))
    assert run.result.steps == 3 * (epochs - 2) and {each.action for each in run.findings} <= {"fix"}, run


def test_a_larger_batch_that_leaves_no_step():
    assert prove(resuming(4, batch=3), "zero-steps", "raise", "after step 4", "ends at step 4").bare.steps == 0


def test_a_resume_at_the_end_of_an_epoch_trains_the_next():
    shown = prove(resuming(3), "zero-steps", "fix", "after step 3")
    assert (shown.bare.steps, shown.result.steps) == (0, 3) and len(set(shown.result.prompts)) == 6


def test_a_checkpoint_past_the_end():
    assert prove(resuming(5, epochs=1), "zero-steps", "raise", "after step 5", "ends at step 3").bare.steps == 0


def test_a_new_rate():
    assert prove(resuming(2, rate=1e-5), "bad-resume", "warn", "1e-05, and goes on with 0.01").bare.rate == 0.01


def test_another_batch_size():
    shown = prove(resuming(4, batch=1), "bad-resume", "warn", "took 2 rows each", "trainer.train_batch_size=2")
    trained = len(first_run()[1].prompts[:8]) + len(shown.bare.prompts)
    assert shown.finding.details["repeated"] == trained - 2 * 6 > 0


@pytest.mark.parametrize("file", ["policy/model_*", *proof.long_tail("policy/optim_*", "trainer_state.pt")])
def test_a_torn_file(file):
    whole = [name for name in first_run()[1].kept if name != "global_step_6"]
    shown = prove(resuming(6, spoiling.cut(file)), "bad-resume", "raise", "global_step_6 is torn", f"{max(whole)}, as")
    assert isinstance(shown.bare, proof.Crash)
