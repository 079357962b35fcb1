"""Healthy SkyRL runs that their owners have customised: the same batches and no false word, in every mode."""

import functools
import importlib
import inspect
import math
from unittest import mock

import pytest
import torch

from integrations import proof
from integrations.proof import needs
from integrations.proof import untouched_in_every_mode as untouched
from integrations.skyrl import rig
from integrations.skyrl.rig import VERSION, training

BASE = rig.TRAINER.RayPPOTrainer
ELEVEN_STEPS = 22


def penalised(row, attempt):
    return -math.inf if attempt % 2 else 1.0


def learns(action):
    return all(batch["advantages"].isfinite().all() and batch["advantages"].any() for batch in untouched(action))


def test_a_subclass_that_clamps_the_generators_rewards():
    class Clamped(BASE):
        def postprocess_generator_output(self, output, uids):
            output["rewards"] = [[max(each, -5.0) for each in rewards] for rewards in output["rewards"]]
            return super().postprocess_generator_output(output, uids)

    assert learns(training(cls=Clamped, score=penalised, rows=12))


@pytest.mark.parametrize(
    ("change", "score"),
    [
        (lambda rewards: rewards.clamp(min=-5.0), penalised),
        (lambda rewards: rewards + torch.arange(len(rewards))[:, None] % 2, lambda *_: 1.0),
    ],
)
@pytest.mark.parametrize("mixin", [False, True])
def test_rewards_that_are_changed_just_before_the_advantages(change, score, mixin):
    class Changes:
        def compute_advantages_and_returns(self, data):
            data["rewards"] = change(data["rewards"])
            return BASE.compute_advantages_and_returns(self, data)

    cls = (
        type("Own", (Changes, BASE), {})
        if mixin
        else type("Own", (BASE,), {"compute_advantages_and_returns": Changes.compute_advantages_and_returns})
    )
    assert learns(training(cls=cls, score=score, rows=ELEVEN_STEPS))


def test_a_subclass_that_adds_to_the_advantages_of_tied_rewards():
    class Curious(BASE):
        def compute_advantages_and_returns(self, data):
            data = super().compute_advantages_and_returns(data)
            data["advantages"] = data["advantages"] + data["sequences"][:, -3:-2] / 100
            return data

    assert learns(training(cls=Curious, score=lambda *_: 1.0, rows=ELEVEN_STEPS))


def test_an_estimator_that_ranks_an_infinite_penalty():
    def ranking(token_level_rewards, response_mask, **_):
        values = (token_level_rewards.sum(dim=-1).argsort().argsort() - 1.5)[:, None] * response_mask
        return values, values

    with mock.patch.dict(rig.TRAINER.ppo_utils.AdvantageEstimatorRegistry._functions, ranking=ranking):
        assert learns(training({"algorithm__advantage_estimator": "ranking"}, score=penalised, rows=12))


@needs(VERSION >= (0, 5), "on-policy distillation")
@pytest.mark.parametrize("reward", [math.nan, 0.0])
def test_distillation_that_ignores_the_tasks_reward(reward):
    class Teacher:
        async def compute_logprobs(self, prompt_ids, response_ids):
            return [-0.5] * len(response_ids)

        async def aclose(self):
            pass

    def action():
        cfg = rig.config(algorithm__policy_loss_type="importance_sampling")
        cfg.trainer.algorithm.opd = importlib.import_module("skyrl.train.opd.config").OPDConfig(use_task_reward=False)
        cls = functools.partial(rig.module("opd.trainer").OPDTrainer, teacher_client=Teacher())
        return rig.finish(rig.build(cfg, cls=cls, score=lambda *_: reward, rows=ELEVEN_STEPS))

    assert learns(action)


def test_a_copy_of_the_trainer_is_named():
    def copy():
        namespace = vars(rig.TRAINER) | {"__name__": "recipe"}
        exec(inspect.getsource(BASE), namespace)
        return namespace["RayPPOTrainer"]

    run = proof.guarded(training(cls=copy()))
    assert len(run.result) == 2
    assert [line.partition(" guarded")[0] for line in run.printed] == ["rlguard: recipe.RayPPOTrainer is only partly"]
