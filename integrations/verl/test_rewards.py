import asyncio
import math
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from verl import DataProto
from verl.trainer.ppo import core_algos, metric_utils, ray_trainer
from verl.workers import reward_manager

from integrations import proof
from integrations.proof import needs, prove, untouched
from integrations.verl import rig
from integrations.verl.rig import ESTIMATORS, VERSION, advantages, rollouts

HEALTHY = [0.0, 1.0, 0.25, 0.75]
HAS_REWARD_LOOP = VERSION >= (0, 7, 1)


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_healthy_advantages_are_identical(estimator):
    untouched(lambda: advantages(rollouts([*HEALTHY, 1.0, 1.0], "aabbcc"), estimator))


@pytest.mark.parametrize("estimator", [each for each in ESTIMATORS if each != "gdpo"])
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_spoiled_group_gets_no_advantage_and_the_others_theirs(estimator, bad):
    def action():
        return advantages(rollouts([1.0, bad, *HEALTHY], "xxaabb"), estimator)

    shown = prove(action, "non-finite-reward", "fix", "row 1", "1 group (2 rows)")
    assert not shown.bare["advantages"].isfinite().all()
    assert not shown.result["advantages"][:2].any()
    alone = advantages(rollouts(HEALTHY, "aabb"), estimator)
    assert proof.bits({key: value[2:] for key, value in shown.result.items()}) == proof.bits(alone)


@pytest.mark.parametrize("estimator", ["grpo", "gae"])
def test_every_group_spoiled(estimator):
    batch = rollouts([math.nan, 1.0])
    result = proof.guarded(lambda: advantages(batch, estimator)).result
    assert not result["advantages"].any()
    assert result["returns"].equal(batch.batch["values"])
    assert batch.batch["token_level_scores"].isfinite().all()


def test_five_steps_with_no_usable_reward_stop_the_run():
    def steps(count):
        return lambda: [advantages(rollouts([math.nan] * 4, "aabb")) for _ in range(count)]

    assert "5 batches in a row" in str(proof.guarded(steps(5)).result.error)
    assert len(proof.guarded(steps(4)).result) == 4


@pytest.mark.parametrize("declared", [True, False])
def test_a_diverged_model_is_not_blamed_on_the_reward_function(declared):
    def action():
        batch = rollouts(HEALTHY, "aabb")
        batch.batch["ref_log_prob"] = batch.batch["old_log_probs"].clone()
        batch.batch["old_log_probs"][0] = math.nan
        batch, _ = ray_trainer.apply_kl_penalty(batch, core_algos.FixedKLController(0.1))
        settings = OmegaConf.merge(rig.ALGORITHM, {"use_kl_in_reward": True} if declared else {})
        return ray_trainer.compute_advantage(batch, "grpo", config=settings).batch["advantages"]

    shown = prove(action, "non-finite-reward", "warn", "a model has diverged")
    assert shown.result[:2].isnan().all()
    assert not any("reward function" in finding.message for finding in shown.findings)


def test_a_spoiled_group_under_pf_ppo():
    def action():
        torch.manual_seed(0)
        settings = OmegaConf.create({"use_pf_ppo": True, "pf_ppo": {"reweight_method": "pow", "weight_pow": 2.0}})
        settings.update(pf_ppo_reweight_method="pow", pf_ppo_weight_pow=2.0)
        return ray_trainer.compute_advantage(
            rollouts([1.0, math.nan, *HEALTHY], "xxaabb"), "gae", config=settings
        ).batch

    shown = prove(action, "non-finite-reward", "fix")
    assert isinstance(shown.bare, proof.Crash)
    assert len(shown.result) == 6 and shown.result["advantages"].isfinite().all()


@needs(VERSION >= (0, 9), "V1 trainer")
def test_a_spoiled_group_in_v1():
    from verl.trainer.ppo.v1.utils import compute_advantage_for_multi_trajectories

    def action():
        keys = ["x_0_0", "x_0_1", "x_1_0", "a_0_0", "a_1_0"]
        batch = rollouts([0.0, math.nan, 1.0, 0.0, 1.0], "xxxaa")
        return compute_advantage_for_multi_trajectories(batch, keys, "grpo").batch["advantages"][:, 0]

    shown = prove(action, "non-finite-reward", "fix")
    assert shown.bare[:3].isnan().all()
    assert shown.result.tolist() == [0, 0, 0, *shown.bare[3:].tolist()]


def test_eight_rewards_of_0_7():
    def action():
        return advantages(rollouts([0.7] * 8 + [0.0, 1.0], "aaaaaaaabb"))["advantages"][:, 0]

    bare = prove(action, "tied-group", "warn", "8 responses", "0.056").bare
    assert bare[0].item() == pytest.approx(0.056, abs=1e-3)
    assert prove(action, "tied-group", "fix", rules="tied-group=fix").result.tolist() == [0] * 8 + bare[8:].tolist()


def test_ties_and_single_responses_that_are_no_fault():
    untouched(lambda: advantages(rollouts([1.0] * 8)))
    untouched(lambda: advantages(rollouts([0.7] * 8), "rloo"))
    untouched(lambda: [advantages(rollouts([5.0, 5.0], "ab")) for _ in range(12)])


@pytest.mark.parametrize("estimator", ["grpo", "gae"])
def test_constant_rewards(estimator):
    def steps(*scores):
        return lambda: [advantages(rollouts(each), estimator) for each in scores]

    flat = [[0.0, 0.0]]
    prove(steps(*flat * 10), "no-signal", "warn", "10 steps")
    untouched(steps(*flat * 9, [0.0, 1.0], *flat * 9))


def test_distillation_needs_no_reward():
    def fit(self):
        return [advantages(rollouts([0.0, 0.0])) for _ in range(12)]

    untouched(lambda: fit(SimpleNamespace(config=OmegaConf.create({"distillation": {"enabled": True}}))))


def test_an_empty_response_moves_its_siblings():
    def action():
        return advantages(rollouts([1.0, 0.0, 0.0], lengths=[0, 2, 2]))

    assert prove(action, "empty-response", "warn", "1 of 3", "row 0").bare["advantages"][1, 0] < 0


def test_a_reward_on_a_masked_tool_token_is_no_fault():
    def action():
        batch = rollouts([1.0, 0.0], lengths=[3, 3])
        batch.batch["response_mask"][:, 2] = batch.batch["response_mask"][0] = 0
        return advantages(batch)

    untouched(action)


def test_only_empty_responses():
    def empty():
        return rollouts([1.0, 0.0], lengths=[0, 0])

    def metrics():
        batch = empty()
        advantages(batch)
        return metric_utils.compute_data_metrics(batch, use_critic=False)

    assert prove(lambda: advantages(empty(), "gae"), "empty-response", "raise").bare.is_a(ValueError)
    if VERSION < (0, 8):
        assert isinstance(prove(metrics, "empty-response", "raise").bare, proof.Crash)
        assert prove(lambda: metric_utils.compute_timing_metrics(empty(), {"gen": 1.0}), "empty-response", "raise")
    else:
        proof.FIXED_UPSTREAM.add("empty-response crash in the metrics")
        prove(metrics, "empty-response", "warn")


def unpadded_output(ids):
    def action():
        from verl.experimental.agent_loop.agent_loop import AgentLoopMetrics, AgentLoopOutput

        fields = {"prompt_ids": [1], "response_ids": ids, "response_mask": ids, "reward_score": 1.0}
        return AgentLoopOutput(**fields, metrics=AgentLoopMetrics(), extra_fields={}).as_dict()

    return action


@needs(VERSION >= (0, 8), "unpadded agent loop output")
def test_an_empty_response_in_v1():
    assert prove(unpadded_output([]), "empty-response", "raise").bare.is_a(IndexError)
    untouched(unpadded_output([1]))


def managing(kind, scores):
    def action():
        if kind == "Batch":
            manager = reward_manager.BatchRewardManager(proof.tokenizer(), 0, lambda **_: scores)
        else:
            buffer = (
                {"overlong_buffer_cfg": SimpleNamespace(enable=False, len=1), "max_resp_len": 4}
                if kind == "DAPO"
                else {}
            )
            manager = getattr(reward_manager, f"{kind}RewardManager")(
                proof.tokenizer(), 0, lambda ground_truth, **_: scores[ground_truth], **buffer
            )
        return manager(rollouts([0.0] * 3), return_dict=True)

    return action


@pytest.mark.parametrize("kind", ["Naive", "DAPO", "Batch"])
def test_reward_managers(kind):
    untouched(managing(kind, [0.0, 1.0, 0.5]))
    untouched(managing(kind, [{"score": 1.0, "acc": 1}] * 3))
    for bad in (None, [1.0, 2.0], "1"):
        assert isinstance(
            prove(managing(kind, [0.0, bad, 1.0]), "malformed-reward", "raise", "row 1").bare, proof.Crash
        )
    shown = prove(managing(kind, [0.0, {"score": 1.0, "pred": "7"}, 0.5]), "ragged-column", "fix", "'pred'")
    assert shown.bare["reward_extra_info"]["pred"] == ["7"]
    assert shown.result["reward_extra_info"]["pred"] == ["", "7", ""]


@pytest.mark.parametrize("prompts", ["abc", "aaa"], ids=["one response each", "three to one prompt"])
def test_a_keys_validation_mean_is_that_of_the_rows_that_have_it(prompts):
    from verl.trainer.ppo import metric_utils

    def validating(scores, sources):
        def action():
            extras = managing("Naive", scores)()["reward_extra_info"]
            return metric_utils.process_validation_metrics(sources, list(prompts), extras)

        return action

    scores, mean = (
        [{"score": 1.0, "steps": 2}, {"score": 0.0}, {"score": 0.5, "steps": 5}],
        f"mean@{prompts.count('a')}",
    )
    metrics = prove(validating(scores, ["doors"] * 3), "ragged-column", "fix").result["doors"]
    assert (metrics["steps"][mean], metrics["score"][mean]) == (3.5, 0.5)
    assert all(map(math.isfinite, metrics["steps"].values()))
    by_source = proof.guarded(validating(scores, ["doors", "maps", "doors"])).result
    assert "steps" in by_source["doors"] and "steps" not in by_source["maps"]
    own_nan = untouched(validating([{"score": 1.0, "steps": math.nan}] * 3, ["doors"] * 3))
    assert math.isnan(own_nan["doors"]["steps"][mean])


def test_too_few_rewards_for_a_batch():
    assert prove(managing("Batch", [1.0]), "malformed-reward", "raise", "1 reward for 3").bare.is_a(IndexError)


def worker_batch(*infos, scores=None):
    from verl.experimental.agent_loop import agent_loop

    half, whole = torch.ones(1, 2).long(), torch.ones(1, 4).long()
    tensors = dict.fromkeys(("prompt_ids", "response_ids", "response_mask"), half)
    tensors |= dict.fromkeys(("input_ids", "position_ids", "attention_mask"), whole)
    outputs = [
        agent_loop._InternalAgentLoopOutput(
            **tensors,
            reward_score=score,
            metrics=agent_loop.AgentLoopMetrics(),
            extra_fields={"reward_extra_info": info},
        )
        for info, score in zip(infos, scores or [1.0] * len(infos), strict=True)
    ]
    return agent_loop.AgentLoopWorker._postprocess(SimpleNamespace(reward_loop_worker_handles=None), outputs)


def extras(batch):
    return {key: batch.non_tensor_batch[key] for key in sorted(batch.meta_info["reward_extra_keys"])}


RICH, POOR = {"acc": 1, "steps": 4.0}, {"acc": 0}


@needs(HAS_REWARD_LOOP, "reward loop")
@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: worker_batch(RICH, POOR), [4.0, math.nan]),
        (lambda: worker_batch(POOR, RICH), [math.nan, 4.0]),
        (lambda: DataProto.concat([worker_batch(POOR), worker_batch(RICH)]), [math.nan, 4.0]),
    ],
)
def test_reward_keys_that_differ_by_row(make, expected):
    shown = prove(lambda: extras(make()), "ragged-column", "fix", "'steps'")
    assert isinstance(shown.bare, proof.Crash) or "steps" not in shown.bare
    np.testing.assert_equal(shown.result["steps"], expected)
    assert metric_utils.process_validation_metrics(["toy"] * 2, ["a", "b"], shown.result)


@needs(HAS_REWARD_LOOP, "reward loop")
def test_reward_values_that_are_lists():
    one, two = {"steps": [1]}, {"steps": [1, 2]}
    for make in (lambda: worker_batch(one, two), lambda: DataProto.concat([worker_batch(one), worker_batch(two)])):
        shown = prove(lambda make=make: rig.contents(make())["columns"], "ragged-column", "fix")
        assert shown.bare.is_a(ValueError)
        assert [list(cell) for cell in shown.result["steps"]] == [[1], [1, 2]]
        assert list(shown.result["reward_extra_info"]) == [one, two]
    untouched(lambda: extras(worker_batch(RICH, RICH)))


@needs(HAS_REWARD_LOOP, "reward loop")
def test_one_missing_score_in_an_agent_loop():
    def keys(scores):
        return lambda: sorted(worker_batch(POOR, POOR, scores=scores).batch.keys())

    assert "rm_scores" not in prove(keys([1.0, None]), "malformed-reward", "raise", "row 1").bare
    untouched(keys([None, None]))


async def in_reward_loop(reward):
    from verl.experimental.reward_loop.reward_loop import RewardLoopWorker
    from verl.experimental.reward_loop.reward_manager.naive import NaiveRewardManager

    worker = object.__new__(RewardLoopWorker)
    worker.config = rig.config()
    worker.reward_manager = NaiveRewardManager(worker.config, proof.tokenizer(), lambda **_: reward)
    return await worker.compute_score(rollouts([0.0]))


@needs(HAS_REWARD_LOOP, "reward loop")
def test_the_reward_loop():
    assert prove(lambda: asyncio.run(in_reward_loop(None)), "malformed-reward", "raise").bare["reward_score"] is None
    untouched(lambda: asyncio.run(in_reward_loop(np.float32(0.5))))


def test_a_manager_that_threads_share_keeps_its_own_function():
    both_inside = threading.Barrier(2)

    def score(**_):
        both_inside.wait(10)
        return 1.0

    manager = reward_manager.NaiveRewardManager(proof.tokenizer(), 0, score)

    def action():
        with ThreadPoolExecutor(2) as pool:
            return list(pool.map(lambda _: manager(rollouts([0.0] * 2), return_dict=True), range(20)))

    untouched(action)
    assert manager.compute_score is score


def test_a_format_that_wins_over_the_accuracy():
    def step(accuracy, form):
        batch = rollouts(HEALTHY, "aabb")
        batch.non_tensor_batch |= {"accuracy": np.array(accuracy), "format": np.array(form)}
        batch.meta_info["reward_extra_keys"] = ["accuracy", "format"]
        return advantages(batch)

    def run(later_accuracy):
        return lambda: [
            step(*scores) for scores in [([1, 1, 1, 0], [1, 0, 0, 0])] * 12 + [(later_accuracy, [1] * 4)] * 11
        ]

    prove(run([0] * 4), "reward-conflict", "warn", "'accuracy' has fallen from 0.75 to 0", "'format' has risen")
    untouched(run([1, 1, 1, 0]))
