"""Healthy uses of verl that their owners have customised: the same bits and no false word, in every mode."""

import math
import sys
from types import SimpleNamespace

import pytest
import torch
from verl.trainer.ppo import core_algos, ray_trainer
from verl.utils.dataset import rl_dataset
from verl.utils.tracking import Tracking
from verl.workers import reward_manager

from integrations import proof
from integrations.proof import chat, needs
from integrations.proof import untouched_in_every_mode as untouched
from integrations.verl import rig
from integrations.verl.rig import VERSION, advantages, rollouts


@pytest.fixture
def with_estimator(monkeypatch):
    def register(values_of):
        def estimate(token_level_rewards, response_mask, **_):
            values = values_of(token_level_rewards.sum(dim=-1))[:, None] * response_mask
            return values, values

        monkeypatch.setitem(core_algos.ADV_ESTIMATOR_REGISTRY, "own", estimate)
        return lambda scores: ray_trainer.compute_advantage(rollouts(scores), "own", config=rig.ALGORITHM).batch

    return register


def test_an_estimator_that_ranks_an_infinite_penalty(with_estimator):
    step = with_estimator(lambda scores: scores.argsort().argsort() - 1.0)
    steps = untouched(lambda: [step([0.0, -math.inf, 1.0])["advantages"][:, 0] for _ in range(6)])
    assert steps[-1].tolist() == [0, -1, 1]


def test_an_estimator_that_learns_from_equal_rewards(with_estimator):
    step = with_estimator(lambda scores: scores - 0.5)
    untouched(lambda: [step([0.7] * 8)["advantages"] for _ in range(11)])


def test_an_estimator_that_does_not_cope_is_repaired(with_estimator):
    step = with_estimator(lambda scores: scores - scores.mean())
    shown = proof.prove(lambda: step([0.0, math.nan])["advantages"], "non-finite-reward", "fix")
    assert shown.bare.isnan().any() and not shown.result.any()


class OwnLoop(ray_trainer.RayPPOTrainer):
    """Its own fit() goes on to change the advantages."""

    def __init__(self):
        self.config, self.global_steps = rig.config(), 0

    def fit(self, scores, steps):
        for self.global_steps in range(1, steps + 1):
            values = advantages(rollouts(scores))["advantages"]
            yield values.nan_to_num() + torch.arange(len(scores))[:, None]


def test_a_trainer_that_shapes_the_advantages_of_tied_rewards():
    untouched(lambda: list(OwnLoop().fit([1.0, 1.0], 11)))


def test_a_trainer_that_mends_a_nan_itself_is_neither_repaired_nor_stopped():
    untouched(lambda: list(OwnLoop().fit([1.0, math.nan], 6)), allow=["non-finite-reward"])


def test_rewards_that_are_shaped_after_the_scores():
    def step():
        batch = rollouts([0.0, 0.0])
        batch.batch["ref_log_prob"] = batch.batch["old_log_probs"]
        batch.batch["token_level_rewards"][1, 0] = 1.0
        return advantages(batch)

    untouched(lambda: [step() for _ in range(11)])


def test_a_reward_manager_whose_function_replaces_itself():
    def action():
        def easy(**_):
            manager.compute_score = lambda **_: 2.0
            return 1.0

        manager = reward_manager.NaiveRewardManager(proof.tokenizer(), 0, easy)
        return manager(rollouts([0.0] * 3)).sum(dim=-1)

    assert untouched(action).tolist() == [1, 2, 2]


def test_a_dataset_that_makes_chats_of_text_prompts():
    class FromText(rl_dataset.RLHFDataset):
        def _build_messages(self, example, *args, **kwargs):
            return chat(example["prompt"])

    def action():
        dataset = rig.dataset([{"prompt": "Hi"}] * 2, cls=FromText, filter_overlong_prompts=False, return_raw_chat=True)
        return dataset[0]["raw_prompt"]

    assert untouched(action) == chat("Hi")


@needs(VERSION >= (0, 9), "V1 trainer")
def test_v1s_padding_rows_are_no_group():
    """At rollout.n=1 they would be the only group of two or more, and always tied."""

    def step(scores):
        batch = rollouts([*scores, 0.0, 0.0], ["a", "b", "pad3f9", "pad3f9"])
        batch.batch["response_mask"][2:] = 0
        return advantages(batch)

    untouched(lambda: [step([0.0, 1.0]) for _ in range(11)])
    (finding,) = proof.guarded(lambda: step([1.0, math.nan])).findings
    assert "1 of 2 rewards" in finding.message


def test_a_fork_that_makes_its_own_advantages_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)

    class Fork(SimpleNamespace):
        def fit(self):
            for step in (1, 2):
                Tracking("project", "run", "console").log({"critic/advantages/mean": 0.0}, step)

    (line,) = proof.guarded(Fork(config=rig.config(), global_steps=1).fit).printed
    assert "Fork is only partly guarded" in line
