"""Stalls, failed allocations and endings in SkyRL's real loops."""

import asyncio
import importlib
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from integrations import mishaps, proof, team
from integrations.lifecycle import ending_of, pause, prove_a_shortage, prove_a_stall
from integrations.skyrl import gpus, rig, workers
from rlguard.adapters.ray._channel import CHANNEL
from tests.clocked import MINUTE


def with_environment(call, mishap, settings=None, **options):
    def action():
        count = mishaps.at_call(call, mishap)
        return rig.training(settings, rows=8, score=lambda _, attempt: count() or float(attempt % 2), **options)()

    return action


def with_engine(delays, clock, **options):
    """The requests with these numbers are answered after so many seconds, and all others at once."""

    def action():
        real = gpus.Engine.generate

        async def generate(engine, *args, **kwargs):
            answer, number = await real(engine, *args, **kwargs), engine.rollouts
            if number in delays:
                async with engine.__dict__.setdefault("in_turn", asyncio.Lock()):
                    await asyncio.sleep(0.2)
                    await asyncio.to_thread(clock.passing(delays[number]).join)
            return answer

        with mock.patch.object(gpus.Engine, "generate", generate):
            return rig.training(**options, rows=8)()

    return action


@pytest.mark.parametrize("threads", [0, 1])
def test_an_environment_that_waits(clock, threads):
    action = with_environment(12, pause(clock), {"environment__skyrl_gym__max_env_workers": threads})
    prove_a_stall(action, "step 3 of 4, while generating", "in wait_for_the_server", "outstanding, of dataset row")


@pytest.mark.parametrize("loop", ["plain", "fully async"])
def test_a_request_that_is_not_answered(clock, loop):
    action = with_engine({11: 4 * MINUTE}, clock, **rig.fully_async() if loop == "fully async" else {})
    prove_a_stall(action, "step 3 of 4, while generating", "in generate", "1 rollout is outstanding, of dataset row")


def test_a_long_tail_that_shrinks_is_quiet(clock):
    proof.untouched(with_engine(dict.fromkeys((9, 10, 11, 12), 2 * MINUTE), clock))


@proof.needs(rig.VERSION >= (0, 2), "update loop that runs without workers")
def test_an_allocation_in_the_update():
    action = mishaps.during(workers.training(8), 3, mishaps.allocate)
    prove_a_shortage(action, "step 3 of 4, while updating", "trainer.micro_train_batch_size_per_gpu")


def saving(folder, crashes_in=4):
    def action():
        trainer = rig.build(rig.config(ckpt_interval=2, ckpt_path=str(folder)), rows=8)
        count, train = mishaps.at_call(crashes_in, mishaps.crash), trainer.train_critic_and_policy
        trainer.train_critic_and_policy = lambda batch: count() or train(batch)
        trainer.dispatch.save_checkpoint = trainer.dispatch.get_node_ids = lambda *_: []
        trainer._cleanup_old_checkpoints = list
        return rig.finish(trainer)

    return action


@proof.needs(not rig.LEGACY, "dispatcher that can be stood in for")
def test_a_crash_gives_the_last_checkpoint(tmp_path):
    ending = ending_of(saving(tmp_path))
    assert ending["text"].startswith("the job crashed in step 4 of 4, while updating: KeyError at mishaps.py")
    assert ending["checkpoint"] == str(tmp_path / "global_step_2")


def in_a_worker():
    """SkyRL's own worker methods, which fail at once for want of a GPU. That is enough to pass the guards."""
    module = importlib.import_module("skyrl.backends.skyrl_train.workers.worker")
    worker, ids = object.__new__(module.PolicyWorkerBase), torch.zeros(2, 8)
    worker.strategy = SimpleNamespace(optimizer_step=lambda *_, **__: None)
    worker.model = worker.optimizer = worker.scheduler = None
    with mock.patch.object(torch.cuda, "current_device", mishaps.allocate):
        calls = (
            worker.optim_step,
            lambda: worker._forward_micro_batch(mock.MagicMock(__getitem__=lambda *_: ids)),
            lambda: worker._forward_backward_micro(mock.Mock(sequences=ids), 1.0),
        )
        return [proof.outcome(each) for each in calls]


@proof.needs(rig.VERSION >= (0, 3), "worker methods of this form")
def test_a_worker_leaves_what_it_knows_of_its_batch():
    note = team.run(lambda: in_a_worker() and CHANNEL.read("shortage"))[0]
    assert (note["tokens"], note["device"], note["process"]) == (16, "host", "the policy worker")
