"""OpenRLHF's real commands save and resume, on DeepSpeed."""

import functools
import shutil

import pytest

from integrations import proof, spoiling
from integrations.openrlhf.ppo_ray.command import RUNS_HERE, in_one_process, rows
from integrations.openrlhf.rig import VERSION, flag
from integrations.openrlhf.test_steps import sft
from integrations.proof import long_tail, prove, untouched
from integrations.team import new_folder

pytestmark = RUNS_HERE
COMMANDS = {
    "offline": lambda size=12, **flags: sft(size, **flags),
    "RL": lambda size=12, **flags: in_one_process(rows(size=size), **flags),
}
both = pytest.mark.parametrize("kind", ["offline", *long_tail("RL")])


def models_part(kind, folder):
    return folder / "_actor" if kind == "RL" else folder


def saving(kind, *torn, **flags):
    def action():
        with spoiling.torn_on_writing(*torn):
            COMMANDS[kind](ckpt__save_steps=1, ckpt__path=(folder := new_folder()), **flags)()
        return spoiling.kept_in(models_part(kind, folder))

    return action


@functools.cache
def first_run(kind, **flags):
    COMMANDS[kind](ckpt__save_steps=2, ckpt__path=(folder := new_folder()), ckpt__max_num=9, **flags)()
    return folder


def resuming(kind, spoil=None, first=None, **flags):
    source = first_run(kind, **first or {})

    def action():
        folder = shutil.copytree(source, new_folder(), dirs_exist_ok=True)
        if spoil:
            spoil(models_part(kind, folder))
        return COMMANDS[kind](ckpt__load_enable=True, ckpt__path=folder, **(first or {}) | flags)()

    return action


WITH_LORA = [pytest.mark.long_tail, proof.needs(VERSION >= (0, 11), "LoRA that runs on this release of torch")]


@pytest.mark.parametrize(
    "flags",
    [
        {},
        *long_tail({"ds__zero_stage": 3}),
        pytest.param({"ds__lora__rank": 2, "ckpt__save_hf": True}, marks=WITH_LORA),
        pytest.param({"ds__lora__rank": 2, "ds__zero_stage": 3}, marks=WITH_LORA),
    ],
)
def test_sound_saves_are_named_in_the_summary(flags):
    summary = proof.summary(saving("offline", **flags))
    assert "saved holds all " in summary and "clean" in summary, summary


@both
def test_rotation_spares_the_last_sound_checkpoint(kind):
    action = saving(kind, "global_step[23]/*model_states.pt", ckpt__max_num=2)
    shown = prove(action, "bad-checkpoint", "fix" if VERSION >= (0, 9, 10) else "warn", "global_step2 is torn")
    assert shown.bare == ["global_step2", "global_step3"]
    assert shown.result == ["global_step1"] * (VERSION >= (0, 9, 10)) + shown.bare


@both
def test_a_continuation_is_quiet(kind):
    untouched(resuming(kind))


@pytest.mark.long_tail
@both
def test_a_finished_job_that_is_queued_again_is_quiet(kind):
    untouched(resuming(kind, first={"size": 8}))


@both
def test_a_new_rate(kind):
    name = "actor__adam__lr" if kind == "RL" else "adam__lr"
    prove(resuming(kind, **{name: 3e-7}), "bad-resume", "warn", "asks for a learning rate of 3e-07")


@both
def test_a_torn_file(kind):
    action = resuming(kind, spoiling.cut("global_step4/*model_states.pt"), first={"size": 16})
    shown = prove(action, "bad-resume", "raise", "global_step4 is torn", "global_step2 into the file 'latest'")
    assert isinstance(shown.bare, proof.Crash)


@pytest.mark.long_tail
def test_checkpoints_that_no_file_names():
    action = resuming("offline", lambda folder: (folder / "latest").unlink())
    prove(action, "bad-resume", "raise", "nothing was loaded", "global_step2 into the file 'latest'")


def test_an_offline_checkpoint_past_the_end():
    prove(resuming("offline", size=4), "zero-steps", "raise", "after step 2", flag("train.max_epochs"))


@pytest.mark.long_tail
@proof.needs(VERSION >= (0, 9), "method that gives the state")
def test_an_rl_checkpoint_past_the_end():
    action = resuming("RL", first={"size": 4, "train__num_episodes": 2}, train__num_episodes=1)
    prove(action, "zero-steps", "raise", "after step 2", flag("train.num_episodes"))
