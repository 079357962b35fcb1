"""verl's own checkpoint manager in one process, and its real commands with shards."""

import contextlib
import itertools
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch
from torchdata.stateful_dataloader import StatefulDataLoader
from transformers import AutoModelForCausalLM
from verl.trainer.ppo.ray_trainer import RayPPOTrainer
from verl.utils.checkpoint.fsdp_checkpoint_manager import FSDPCheckpointManager

from integrations import checking, proof, spoiling
from integrations.proof import prove, untouched
from integrations.team import new_folder
from integrations.verl import rig, test_sft_command
from integrations.verl.main_ppo import command
from integrations.verl.rig import VERSION
from integrations.verl.test_lifecycle import whole_command
from integrations.verl.test_main_ppo import NO_VALIDATION, TRAINERS, TWO_RANKS
from integrations.verl.test_sft_command import HEALTHY, sft, unguarded  # noqa: F401


@contextlib.contextmanager
def one_rank(rate=0.01, **contents):
    """The model is not sharded, as one process has no group."""
    model = AutoModelForCausalLM.from_pretrained(proof.model_folder())
    optimizer = torch.optim.AdamW(model.parameters(), rate)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer)
    with mock.patch.multiple(
        torch.distributed, barrier=mock.DEFAULT, get_rank=lambda *_: 0, get_world_size=lambda *_: 1
    ):
        yield FSDPCheckpointManager(model, optimizer, scheduler, proof.tokenizer(), **contents)


def save(folder, *torn, steps=3, keep=None):
    with one_rank() as manager, spoiling.torn_on_writing(*torn):
        for step in range(1, steps + 1):
            manager.save_checkpoint(f"{folder}/global_step_{step}/actor", global_step=step, max_ckpt_to_keep=keep)
    return spoiling.kept_in(folder)


def saving(*torn, **options):
    return lambda: save(tempfile.mkdtemp(dir=proof.SCRATCH.name), *torn, **options)


def loading(*torn, rate=0.01):
    def action():
        with one_rank(rate) as manager:
            manager.load_checkpoint(f"{folder}/global_step_3/actor")
        return manager.lr_scheduler.base_lrs

    save(folder := tempfile.mkdtemp(dir=proof.SCRATCH.name), *torn)
    return action


def test_sound_saves_and_a_continuation_are_quiet():
    assert untouched(saving(keep=1)) == ["global_step_3"]
    assert untouched(loading()) == [0.01]
    assert "global_step_3 holds all 11 trained tensors" in proof.summary(saving())


def test_rotation_spares_the_last_sound_checkpoint_until_a_newer_one_is():
    torn = "global_step_[23]/actor/model_*"
    shown = prove(saving(torn, keep=2), "bad-checkpoint", "fix", "global_step_2 is torn", "spares global_step_1")
    assert (shown.bare, shown.result) == (["global_step_2", "global_step_3"], ["global_step_1", *shown.bare])
    assert proof.guarded(saving(torn, keep=2, steps=5)).result == ["global_step_4", "global_step_5"]


def test_it_claims_to_spare_only_what_is_left():
    run = proof.guarded(saving("global_step_[23]/actor/model_*", keep=1))
    assert ("spares" in run.findings[0].message) == ("global_step_1" in run.result) == (VERSION >= (0, 7, 1))


@proof.needs(VERSION >= (0, 5), "checkpoint_config")
def test_an_export_that_rlguard_cannot_read_is_named():
    def action():
        whole = mock.patch(f"{FSDPCheckpointManager.__module__}.get_fsdp_full_state_dict", unsharded)
        with one_rank(checkpoint_config={"save_contents": ["model", "hf_model"]}) as manager, whole:
            manager.save_checkpoint(f"{new_folder()}/global_step_1/actor", global_step=1)

    def unsharded(model, **_):
        return model.state_dict()

    unread = "the saved model is not compared with the trained one"
    assert unread not in proof.summary(action)
    with spoiling.exports_as_a_pickle():
        assert unread in proof.summary(action)


def test_a_new_rate():
    assert prove(loading(rate=1e-5), "bad-resume", "warn", "1e-05, and goes on with 0.01").bare == [0.01]


def test_a_torn_file():
    action = loading("global_step_3/actor/optim_*")
    shown = prove(action, "bad-resume", "raise", "global_step_3 is torn", "global_step_2, as that is the newest whole")
    assert isinstance(shown.bare, proof.Crash)


def resuming(step, batch=2, rows=16):
    """The first run had one epoch of 16 rows, in batches of 2. The action gives how many rows are still trained on."""
    folder, first = (
        Path(tempfile.mkdtemp(dir=proof.SCRATCH.name), f"global_step_{step}"),
        StatefulDataLoader(range(16), 2),
    )
    list(itertools.islice(first, step))
    folder.mkdir()
    torch.save(first.state_dict(), folder / "data.pt")
    settings = ["trainer.resume_mode=resume_path", f"trainer.resume_from_path={folder}", "trainer.total_epochs=1"]

    def action():
        trainer, loader = object.__new__(RayPPOTrainer), StatefulDataLoader(range(rows), batch, drop_last=True)
        vars(trainer).update(config=rig.config(*settings, f"data.train_batch_size={batch}"), train_dataloader=loader)
        vars(trainer).update(actor_rollout_wg=mock.Mock(), use_critic=False, total_training_steps=len(loader))
        trainer._load_checkpoint()
        return max(len(loader) - trainer.global_steps, 0) * batch

    return action


@pytest.mark.parametrize("step", [2, 8])
def test_its_place_in_the_data_and_a_finished_job_are_quiet(step):
    assert untouched(resuming(step)) == 16 - 2 * step


def test_the_rows_that_a_larger_batch_skips():
    shown = prove(resuming(2, batch=4), "bad-resume", "warn", "data.train_batch_size=2")
    assert shown.finding.details["skipped"] == 16 - 2 * 2 - shown.bare == 4


@pytest.mark.parametrize("change", [{"batch": 4}, {"rows": 6}])
def test_a_resume_with_no_step_left(change):
    assert prove(resuming(4, **change), "zero-steps", "raise", "after step 4").bare == 0


def after_step_2(checkpoints, folder):
    shutil.copytree(checkpoints, folder, dirs_exist_ok=True)
    shutil.rmtree(folder / "global_step_4")
    (folder / "latest_checkpointed_iteration.txt").write_text("2")
    return folder


@pytest.mark.processes
@proof.needs(VERSION >= (0, 9), "platform registry, through which a CPU stands in")
def test_check_shows_what_a_resumed_command_will_do(unguarded, tmp_path):  # noqa: F811
    settings = {
        "optim__lr": 1e-5,
        "trainer__total_training_steps": 9,
        "trainer__save_freq": 5,
        "trainer__total_epochs": 3,
    }
    words = test_sft_command.words(tmp_path, HEALTHY, checkpoints=unguarded[1], **settings)
    done, outcome = checking.command(*words, variables=command.environment(tmp_path))
    messages = {each["rule"]: each["message"] for each in outcome["findings"]}
    assert "1e-05, and goes on with 0.001" in messages["bad-resume"], done.stderr
    assert "last 1 step will be in no checkpoint" in messages["unsaved-steps"]
    proof.PROVED.add("unsaved-steps")


@whole_command
def test_the_fix_for_a_new_rate_gives_that_rate(unguarded, tmp_path):  # noqa: F811
    folder = after_step_2(unguarded[1], tmp_path)
    job = sft(HEALTHY, guarded=True, checkpoints=folder, optim__lr=1e-5, checkpoint__load_contents="[model]")
    assert "bad-resume" not in job.rules and list(job.result) == [3, 4], job.output
    assert command.metrics(job.logs.parent)[3]["train/lr"] == 1e-5


@whole_command
def test_supervised_shards_of_two_ranks_and_an_export(tmp_path):
    settings = {"checkpoints": tmp_path, "ranks": 2, "trainer__save_freq": 2}
    job = sft(HEALTHY, guarded=True, checkpoint__save_contents="[model,optimizer,extra,hf_model]", **settings)
    assert job.report["verdict"] == "clean" and "global_step_4 holds all" in str(job.report["verified"]), job.report
    spoiling.cut("global_step_4/model_*rank_1.pt")(tmp_path)
    resumed = sft(HEALTHY, guarded=True, trainer__total_epochs=3, **settings)
    resumed.assert_stopped_by("bad-resume", "rank_1.pt is cut short", "global_step_2, as that is the newest whole")


@whole_command
@pytest.mark.parametrize(("trainer", "ranks"), [("V1", TWO_RANKS), ("older", {})], ids=["V1", "older"])
def test_rl_loses_its_last_step_and_resumes_with_a_new_rate(tmp_path, trainer, ranks):
    settings = NO_VALIDATION | TRAINERS[trainer] | ranks | {"trainer.default_local_dir": tmp_path}
    settings |= {"trainer.save_freq": 2, "trainer.total_training_steps": 9}
    job = command.run(["none"] * 3, guarded=True, settings=settings)
    assert job.rules == ["unsaved-steps"] and "last 1 step will be in no checkpoint" in job.output, job.output
    assert (max(job.result), spoiling.kept_in(tmp_path)) == (3, ["global_step_2"])
    assert "global_step_2 holds all" in str(job.report["verified"]) and not job.report["unwatched"], job.report
    settings |= {"trainer.total_training_steps": 3, "actor_rollout_ref.actor.optim.lr": 1e-5}
    resumed = command.run(["none"] * 3, guarded=True, settings=settings)
    assert resumed.rules == ["bad-resume"] and resumed.result[3]["actor/lr"] == 1e-3, resumed.output
    assert spoiling.kept_in(tmp_path) == ["global_step_2", "global_step_3"]


def steps_with_an_actor(job):
    return {int(path.parent.name.rpartition("_")[2]) for path in job.logs.parent.glob("checkpoints/*/actor")}


@whole_command
def test_rotation_spares_the_checkpoint_from_before_a_collapse():
    settings = NO_VALIDATION | {"data.shuffle": True, "trainer.save_freq": 6, "trainer.max_actor_ckpt_to_keep": 2}
    bare, job = (command.run(["falls everywhere"] * 24, guarded=each, settings=settings) for each in (False, True))
    (message,) = job.messages("collapse")
    assert "began at step 8" in message and "spares global_step_6" in message, job.output
    assert steps_with_an_actor(bare) == {18, 24} and steps_with_an_actor(job) == {6, 18, 24}
    curves = proof.curves_in(job.logs)
    for name, key in {"reward": "critic/score/mean", "gradient norm": "actor/grad_norm"}.items():
        assert curves[name] == pytest.approx({step: job.result[step][key] for step in range(1, 25)}, rel=1e-3), name
    proof.PROVED.add("collapse")
