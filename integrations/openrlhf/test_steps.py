"""Whether the model learns, on DeepSpeed: in the offline commands, and in the RL loop in one process."""

import shutil
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from integrations import jobs, proof, unstable
from integrations.openrlhf import vllm_on_cpu
from integrations.openrlhf.cpu_cli import training
from integrations.openrlhf.ppo_ray.command import RUNS_HERE, WITH_EXECUTORS, every_row, in_one_process, rows
from integrations.openrlhf.rig import VERSION, flag, pair
from integrations.proof import needs, prove, untouched

pytestmark = RUNS_HERE
long_tail = pytest.mark.long_tail
RULE = "non-finite-step"
ANSWERED = [{"input": f"Door {number}?", "output": " left"} for number in range(24)]
PAIRS = [pair(f"Door {number}?") for number in range(100)]
CHECKS_BFLOAT16 = proof.version("deepspeed") > (0, 17, 6)


def sft(size=12, **flags):
    return training("sft", ANSWERED[:size], data__output_key="output", **{"adam__lr": 1e-2} | flags)


def is_finite(weights):
    return all(each.isfinite().all() for each in weights.values())


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_one_bad_step(stage):
    skips_by_itself = CHECKS_BFLOAT16 and stage < 3
    action = unstable.during(sft(ds__zero_stage=stage), 2)
    shown = prove(action, RULE, "warn" if skips_by_itself else "fix", "optimizer step 2", "skipped the step")
    assert is_finite(shown.bare) == skips_by_itself and is_finite(shown.result) and shown.messages == [RULE]


def test_a_skipped_step_leaves_the_weights_as_they_were():
    constant = {"ds__zero_stage": 3, "lr_scheduler": "constant"}
    skipped = proof.guarded(unstable.during(sft(4, **constant), 1)).result
    start = load_file(f"{proof.model_folder()}/model.safetensors")
    assert all(skipped[name].equal(weight.to(skipped[name].dtype)) for name, weight in start.items())
    summary = proof.summary(unstable.during(sft(**constant), 1))
    assert "verified: weights finite; 1 of 3 steps skipped; weights moved" in summary


def test_five_skips_in_a_row_without_zero():
    """0.8 trains in float32 unless it is told otherwise. DeepSpeed then has no norm, and the weights show the fault."""
    prove(unstable.during(sft(24), *range(9)), RULE, "raise", "5 steps in a row" if VERSION >= (0, 9) else "weights")


def test_a_learning_rate_of_0():
    prove(
        sft(adam__lr=0, ds__zero_stage=3, lr_scheduler="constant"),
        "frozen-weights",
        "warn",
        "3 steps",
        "learning rate is 0",
    )


def test_bfloat16_with_deepspeeds_float32_copy():
    assert untouched(sft(24, adam__lr=1e-8, ds__zero_stage=2))


def test_a_nan_reward_that_is_left_in_gets_one_message():
    run = proof.guarded(in_one_process(rows("NaN", size=4), ds__zero_stage=3), rules="non-finite-reward=warn")
    assert run.rules == ["non-finite-reward", RULE] and run.messages == ["non-finite-reward"] and run.result.is_finite


@long_tail
def test_a_bad_step_of_the_critic():
    action = in_one_process(rows(size=4), algo__advantage__estimator="gae", ds__zero_stage=3)
    messages = [proof.guarded(unstable.during(action, number)).findings[0].message for number in (1, 5)]
    assert sorted(message.split()[2] for message in messages) == ["critic's", "policy's"]


def test_a_run_that_only_warms_its_critic_up():
    assert not untouched(in_one_process(rows(), algo__advantage__estimator="gae", critic__freezing_steps=5)).has_moved


def scored_by(folder, **flags):
    models = {"reward__remote_url": None, "reward__model_name_or_path": folder}
    return in_one_process(rows(size=4), **models, **flags)


def test_a_reward_model_whose_head_has_another_name(tmp_path):
    shutil.copytree(proof.model_folder("SequenceClassification"), tmp_path, dirs_exist_ok=True)
    weights = load_file(tmp_path / "model.safetensors")
    weights["reward_head.weight"] = weights.pop("score.weight")
    save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})
    prove(
        scored_by(tmp_path),
        "reward-head",
        "warn",
        "random head",
        f"set {flag('ds.value_head_prefix')} to 'reward_head'",
    )
    assert untouched(scored_by(tmp_path, ds__value_head_prefix="reward_head")).has_moved


@long_tail
def test_a_language_model_given_as_the_reward_model():
    prove(scored_by(proof.model_folder()), "reward-head", "warn", "trained as a reward model")


@long_tail
def test_lora_leaves_the_new_head_frozen_and_unsaved():
    action = training(
        "rm",
        PAIRS,
        train__batch_size=50,
        train__micro_batch_size=50,
        ds__lora__rank=4,
        ds__lora__target_modules="q_proj",
    )
    shown = prove(action, "reward-head", "warn", "new head is not trained", flag("ds.lora.rank"))
    if VERSION >= (0, 11):  # here, older releases go on to crash before they save
        assert shown.bare and not [name for name in shown.bare if "score" in name]


@WITH_EXECUTORS
def test_an_extra_log_that_never_has_a_score():
    flags = {"rollout__batch_size": 1, "train__batch_size": 4}
    prove(in_one_process(every_row("NaN log all", size=10), **flags), "dead-reward", "warn", "the extra key 'accuracy'")


@needs(VERSION >= (0, 11), "--algo.advantage.is_correction_level")
def test_a_weight_sync_that_scrambles():
    action, real = (
        in_one_process(rows(), algo__advantage__is_correction_level="token"),
        vllm_on_cpu.WeightSender.broadcast,
    )
    untouched(action)
    with mock.patch.object(
        vllm_on_cpu.WeightSender, "broadcast", lambda self, tensor, **rest: real(self, tensor * -5, **rest)
    ):
        prove(action, "policy-mismatch", "warn", "step 2")


@long_tail
@pytest.mark.processes
def test_two_ranks_with_the_fault_on_one(tmp_path):
    command = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command += [f"--master-port={proof.free_port()}", "-m", "integrations.openrlhf.two_ranks", tmp_path]
    done = proof.python(*command, variables=jobs.guarding(tmp_path))
    assert done.returncode == 0, done.stderr
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in (0, 1))
    assert proof.bits(first["skipped"]) == proof.bits(second["skipped"])
    assert all(weights.isfinite().all() for weights in first["skipped"])
    for streak, ruin in (first["stops"], second["stops"]):
        assert "5 steps in a row" in streak and "a save is due" in ruin
    assert not (tmp_path / "checkpoints").exists()
    assert (
        "weights finite; 1 of 6 steps skipped; weights moved (SFTTrainer)"
        in jobs.Job.of(done, tmp_path, None).report["verified"]
    )
