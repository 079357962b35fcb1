"""A bug in any guard or rule costs one warning. test_main_ppo.py breaks them all at once in the whole command."""

import asyncio
import json

import numpy as np
import pytest
from torch.utils.data import DataLoader
from verl import DataProto
from verl.trainer.ppo import metric_utils
from verl.utils.dataset import rl_dataset
from verl.utils.tracking import Tracking
from verl.workers import reward_manager

from integrations import containment, proof
from integrations.verl import (
    rig,
    test_agents,
    test_checkpoints,
    test_datasets,
    test_failed_rewards,
    test_learning,
    test_lifecycle,
    test_long_prompts,
    test_rewards,
    test_sft,
    test_sizes,
)
from integrations.verl.rig import VERSION

OUT_OF_REACH = {
    # They need Ray or a training worker. test_main_ppo.py breaks them in the whole command.
    "verl.phases.engine_batch",
    "verl.phases.micro_batch",
    "verl.phases.older_batch",
    "verl.phases.optimizer_step",
    "verl.phases.rollout",
    "verl.rollouts.queued_batch",
    "verl.sft.first_batches",
    "verl.steps.engine_batch",
    "verl.steps.older_update",
    "verl.steps.optimizer_step",
    "verl.steps.saving",
    "verl.steps.schedule",
    "verl.tokens.first_queued_batches",
    "verl.failed_samples.each_poll",
    "verl.failed_samples.in_worker",
    "verl.failed_samples.sample",
    "verl.filtering.each_poll",
    "verl.stops.in_worker",
    # Only a supervised trainer's or a resuming trainer's calls count.
    "verl.phases.supervised_checkpoint",
    "verl.phases.supervised_trainer_is_built",
    "verl.sft.training_begins",
    "verl.tokens.training_begins",
    "verl.zero_steps.loader_state",
    # Only a failed call runs it.
    "verl.blind_rewards.handler",
    # It starts 64 processes a call.
    "verl.failed_rewards.all_scores",
    "verl.failed_rewards.one_score",
    "verl.failed_rewards.prime",
}
if VERSION < (0, 9):  # there the agent worker needs Ray
    OUT_OF_REACH |= {f"verl.agents.{name}" for name in ("episode", "request", "agent_loop")}
if not test_rewards.HAS_REWARD_LOOP:  # the agent loop's worker then exists only as a Ray actor
    OUT_OF_REACH |= {
        "verl.empty_responses.padded_outputs",
        "verl.reward_extras.agent_loop_batch",
        "verl.reward_values.agent_loop_scores",
    }


def load():
    rows = DataLoader(rig.dataset([test_datasets.SHORT] * 2), 2, collate_fn=rl_dataset.collate_fn)
    return len(DataProto.from_single_dict(next(iter(rows)) | {"ids": rig.rollouts([0.0] * 2).batch["prompts"]}))


def step():
    batch = DataProto.concat([rig.rollouts([0.0, 1.0], "aa"), rig.rollouts([0.5, 0.25], "bb")])
    batch = batch.union(
        DataProto(non_tensor_batch={"accuracy": np.copy(batch.non_tensor_batch["accuracy"])}, batch=batch.batch)
    )
    batch = next(batch.make_iterator(4, 1))
    for manager in (
        reward_manager.NaiveRewardManager(proof.tokenizer(), 0, lambda ground_truth, **_: float(ground_truth)),
        reward_manager.BatchRewardManager(proof.tokenizer(), 0, lambda ground_truths, **_: list(ground_truths)),
    ):
        batch.batch["token_level_rewards"] = manager(batch, return_dict=True)["reward_tensor"]
    advantages = rig.advantages(batch)
    metrics = metric_utils.compute_data_metrics(batch, use_critic=False)
    Tracking("project", "run", "console").log(metrics, 1)
    return advantages, metrics


def rollout():
    batch = test_rewards.worker_batch(test_rewards.RICH, test_rewards.RICH)
    return rig.contents(batch), asyncio.run(test_rewards.in_reward_loop(0.5))


@proof.together_and_alone
def test_a_bug_in_each_hook(contained_errors_fail_the_test, alone):
    actions = [load, lambda: test_datasets.older_trainer(4), step]
    actions += [rollout] * test_rewards.HAS_REWARD_LOOP + [test_rewards.unpadded_output([1])] * (VERSION >= (0, 8))
    actions += [
        test_sizes.validation({}),
        test_failed_rewards.validation([0.5]),
        test_sft.loss_tokens([test_sft.SHORT]),
    ]
    actions += [test_lifecycle.timed("", None)]
    actions += [test_checkpoints.saving(keep=1), test_checkpoints.loading(), test_checkpoints.resuming(2)]
    if test_failed_rewards.HAS_RATE_LIMITS:
        actions += [test_failed_rewards.with_limits(1.0)]
    actions += [test_learning.with_engines(lambda: [(test_learning.TABLE,) * 2])]
    actions += [test_learning.older_actor(1)] * (VERSION[:2] == (0, 5))
    if VERSION >= (0, 9):
        actions += [test_long_prompts.in_agent_loop(rl_dataset.RLHFDataset, proof.chat("Door?"))]
        actions += [test_agents.searching()]
    actions += [test_agents.scoring(*test_agents.named(test_agents.READ))]
    assert containment.break_each_hook(["verl"], actions, contained_errors_fail_the_test, alone=alone) <= OUT_OF_REACH


@proof.together_and_alone
def test_a_bug_in_each_check(contained_errors_fail_the_test, alone):
    assert {"no-signal", "dead-reward"} <= containment.break_each_check(
        step, contained_errors_fail_the_test, alone=alone
    )


RAY_DRIVER = """
import json, sys, ray, rlguard
from integrations import containment
from rlguard.patch import registry
rlguard.install()
for each in registry.bindings_of("ray"):
    each.hook.body = getattr(containment, sys.argv[2])(each.hook.body)
ray.init(**json.loads(sys.argv[1]))
print("the task gave", ray.get(ray.remote(lambda: 7).remote()))
print("failed:", {each.state for each in rlguard.status() if each.target == "ray:init"})
ray.shutdown()
"""


@pytest.mark.processes
@pytest.mark.long_tail
@pytest.mark.parametrize("failing", ["fails_before", "fails_after"])
def test_a_bug_in_each_hook_of_rays_layer(ray_sandbox, failing):
    done = ray_sandbox.python(
        "-c", RAY_DRIVER, json.dumps(ray_sandbox.init_options()), failing, variables={}, bugs=True
    )
    assert "the task gave 7" in done.stdout and "failed: {'failed'}" in done.stdout, done.stdout + done.stderr
