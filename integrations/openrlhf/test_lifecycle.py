"""Stalls, failed allocations and endings in OpenRLHF's offline commands and in its RL loop."""

from unittest import mock

import pytest

from integrations import checking, mishaps, proof
from integrations.lifecycle import ending_of, pause, prove_a_shortage, prove_a_stall
from integrations.openrlhf.cpu_cli import training
from integrations.openrlhf.ppo_ray import one_process
from integrations.openrlhf.ppo_ray.command import RUNS_HERE, WITH_EXECUTORS, in_one_process, on_ray, rows
from integrations.openrlhf.rig import VERSION, flag
from integrations.openrlhf.test_steps import PAIRS, sft

pytestmark = RUNS_HERE
ON_RAY = [pytest.mark.processes, pytest.mark.long_tail, proof.needs(VERSION >= (0, 11), "place in the tests on Ray")]


def on_real_ray(test):
    for mark in ON_RAY:
        test = mark(test)
    return test


def test_an_offline_step_that_waits(clock):
    action = mishaps.during(sft(16, train__micro_batch_size=2), 6, pause(clock))
    prove_a_stall(action, "step 3 of 4, while updating", "in wait_for_the_server")


def test_an_offline_allocation():
    action = mishaps.during(training("dpo", PAIRS[:12]), 3, mishaps.allocate)
    prove_a_shortage(action, "step 3 of 3, while updating", "the largest that fitted", flag("train.micro_batch_size"))


def test_an_offline_crash_gives_the_last_checkpoint(tmp_path):
    ending = ending_of(mishaps.during(sft(16, ckpt__save_steps=2, ckpt__path=tmp_path), 4, mishaps.crash))
    assert ending["text"].startswith("the job crashed in step 4 of 4, while updating: KeyError at mishaps.py")
    assert ending["checkpoint"] == str(tmp_path / "global_step2") and (tmp_path / "global_step2").is_dir()


def waiting_for_result(number, mishap, **flags):
    def action():
        count, real = mishaps.at_call(number, mishap), one_process._wait
        with mock.patch.object(one_process, "_wait", lambda *args, **kwargs: count() or real(*args, **kwargs)):
            return in_one_process(rows(size=12), **flags)()

    return action


@WITH_EXECUTORS
def test_responses_that_do_not_come_back(clock):
    action = waiting_for_result(11, pause(clock))
    prove_a_stall(action, "step 3 of 3, while generating", "8 rollouts are outstanding, of dataset rows ")


def test_an_update_that_waits(clock):
    prove_a_stall(mishaps.during(in_one_process(rows(size=12)), 9, pause(clock)), "step 3 of 3, while updating")


def test_an_allocation_in_rl_and_the_last_checkpoint(tmp_path):
    action = mishaps.during(
        in_one_process(rows(size=12), ckpt__save_steps=2, ckpt__path=tmp_path), 10, mishaps.allocate
    )
    prove_a_shortage(action, "step 3 of 3, while updating", "this batch has", flag("train.micro_batch_size"))
    assert ending_of(action)["checkpoint"] == str(tmp_path / "_actor" / "global_step2")
    assert (tmp_path / "_actor" / "global_step2").is_dir()


@WITH_EXECUTORS
def test_the_first_evaluation_is_quiet(clock, tmp_path):
    held_out = checking.write_jsonl(tmp_path / "eval.jsonl", rows(size=1))
    flags = {"eval__dataset": held_out, "eval__steps": 3, "ckpt__best_metric_key": "none"}
    proof.untouched(waiting_for_result(13, pause(clock, 1800), **flags))


@on_real_ray
@pytest.mark.parametrize("flags", [{}, {"train__async_enable": True}], ids=["plain", "async"])
def test_a_reward_function_that_hangs_ends_the_job_on_ray(flags):
    job = on_ray(rows("hang all"), guarded=True, rules="stalled=raise", more={"RLGUARD_STALL_AFTER": "25s"}, **flags)
    # The function holds up its engine's event loop, and with it the other prompts of that step.
    job.assert_stopped_by("stalled", "1 engine is at reward.py:", "16 rollouts are outstanding, of dataset rows ")


@on_real_ray
def test_a_workers_allocation_on_ray():
    job = on_ray(rows(), guarded=True, more={mishaps.VARIABLE: "1:3:allocate"}, actor__num_gpus_per_node=2)
    (message,) = job.messages("out-of-memory")
    assert "step 2 of 2, while updating; rank 1 of the actor workers" in message and "this batch has" in message
    assert (job.ending["kind"], job.ending["rank"], job.ending["role"]) == ("crashed", 1, "actor worker")
