"""Rewards in `train_ppo_ray`, in one process. test_rl_on_ray.py proves the same seams on Ray."""

import asyncio
import math
import re
from unittest import mock

import pytest
from openrlhf.trainer.ppo_utils import experience_maker
from openrlhf.trainer.ppo_utils.experience_maker import RemoteExperienceMaker

from integrations import checking, proof
from integrations.openrlhf.ppo_ray.command import (
    AGENT,
    HAS_EXECUTORS,
    RUNS_HERE,
    WITH_EXECUTORS,
    every_row,
    in_one_process,
    rows,
)
from integrations.openrlhf.rig import VERSION, flag
from integrations.proof import Crash, needs, prove, untouched, untouched_in_every_mode

pytestmark = RUNS_HERE
long_tail = pytest.mark.long_tail

GAE = {"algo__advantage__estimator": "gae", "algo__kl__init_coef": 0.01}
FILTERED = {"algo__dynamic_filtering_enable": True}
EIGHT = {"rollout__n_samples_per_prompt": 8, "train__batch_size": 32}


def one_step(*labels, **flags):
    return in_one_process(rows(*labels, size=4), **flags)


def reward_model():
    return {"reward__remote_url": None, "reward__model_name_or_path": proof.model_folder("SequenceClassification")}


@pytest.mark.parametrize(
    "flags",
    [
        {},
        {"ds__zero_stage": 3},
        GAE,
        {"algo__kl__init_coef": 0.01, "algo__kl__use_loss": True},
        {"algo__advantage__estimator": "reinforce", "rollout__n_samples_per_prompt": 1, "train__batch_size": 4},
        {"algo__advantage__estimator": "reinforce_baseline", "rollout__micro_batch_size": 1},
        {"algo__advantage__estimator": "rloo"},
        FILTERED,
    ],
    ids=str,
)
def test_a_healthy_run_is_untouched(flags):
    trained = untouched(in_one_process(rows(), **flags))
    assert trained.has_moved and trained.is_finite and len(trained.steps) == 2


def test_a_reward_model_leaves_the_rewards_none_until_later():
    assert untouched(one_step(**reward_model())).has_moved


@pytest.mark.parametrize("form", ["int", *["list", "tensor"] * HAS_EXECUTORS, *["bool"] * (VERSION >= (0, 11))])
def test_unusual_rewards_that_work(form):
    assert untouched(in_one_process(every_row(f"{form} all", size=4))).has_moved


@pytest.mark.parametrize(
    ("label", "flags"),
    [("NaN", {}), pytest.param("-inf", {}, marks=long_tail), pytest.param("NaN", GAE, marks=long_tail)],
    ids=str,
)
def test_one_reward_that_is_not_finite_ruins_zero_3(label, flags):
    phrases = "1 of 16 rewards", "step 1", "dataset row 1", "gave 1 group (4 rows)", flag("reward.remote_url")
    shown = prove(one_step(label, ds__zero_stage=3, **flags), "non-finite-reward", "fix", *phrases)
    assert not shown.bare.is_finite
    assert shown.result.is_finite and shown.result.has_moved
    assert all(map(math.isfinite, shown.result.steps[1].values()))
    assert len(shown.findings) == 1


@long_tail
def test_a_reward_models_nan_is_repaired_too():
    from openrlhf.trainer.ray.launcher import RewardModelActor

    actor = RewardModelActor.__ray_metadata__.modified_class
    real = actor.forward

    def forward(self, sequences, **inputs):
        scores = real(self, sequences, **inputs)
        scores[0] *= math.nan if "Door 1" in proof.tokenizer().decode(sequences[0]) else 1
        return scores

    with mock.patch.object(actor, "forward", forward):
        shown = prove(one_step(ds__zero_stage=3, **reward_model()), "non-finite-reward", "fix", "the reward model")
    assert not shown.bare.is_finite and shown.result.is_finite


def test_an_infinity_that_reinforce_clips_is_left_alone():
    assert untouched(one_step("-inf", algo__advantage__estimator="reinforce")).is_finite


@needs(VERSION >= (0, 9), "penalty for a response that is cut off")
def test_a_nan_that_a_penalty_replaces_is_left_alone():
    flags = {"rollout__max_new_tokens": 1, "reward__stop_properly_penalty_coef": -0.5}
    assert untouched(one_step("NaN", **flags), allow=["frozen-weights"]).is_finite  # all get the same penalty


@long_tail
def test_five_steps_with_no_usable_reward_stop_the_run():
    shown = prove(in_one_process(every_row("NaN all", size=20)), "non-finite-reward", "raise", "5 steps in a row")
    assert len(shown.bare.steps) == 5


@long_tail
@WITH_EXECUTORS
def test_a_nan_that_the_filter_discards_is_reported():
    shown = prove(in_one_process(rows("NaN", size=9), **FILTERED), "non-finite-reward", "warn", "1 of 4 rewards")
    assert shown.bare.is_finite and len(shown.findings) == 1


def evaluated(label, tmp_path):
    held_out = checking.write_jsonl(tmp_path / "eval.jsonl", rows(label, size=2))
    return in_one_process(
        [row | {"input": f"Gate {row['input']}"} for row in rows(size=4)],
        eval__dataset=held_out,
        eval__steps=1,
        eval__n_samples_per_prompt=2,
        ckpt__best_metric_key="none",
    )


@WITH_EXECUTORS
def test_rewards_in_evaluation(tmp_path):
    untouched(evaluated("none", tmp_path))
    prove(evaluated("NaN", tmp_path), "non-finite-reward", "warn", "1 of 4 rewards", "compute_eval_metrics")
    assert isinstance(prove(evaluated("None", tmp_path), "malformed-reward", "raise", "None").bare, Crash)


def test_a_tie_gets_an_advantage_from_rounding():
    action = in_one_process(every_row("0.7 all", size=4), **EIGHT)
    shown = prove(
        action, "tied-group", "warn", "32 responses", "up to 10", f"{flag('algo.advantage.estimator')} dr_grpo"
    )
    assert shown.bare.has_moved
    assert not prove(action, "tied-group", "fix", rules={"tied-group": "fix"}).result.has_moved


@long_tail
def test_a_tie_beside_a_kl_term_in_the_reward():
    def second_step(label):
        return in_one_process(rows(label, size=4), algo__kl__init_coef=0.5, train__num_episodes=2, **EIGHT)

    exact = untouched(second_step("0.5 all")).steps[2]
    shown = prove(second_step("0.7 all"), "tied-group", "fix", "8 responses", "up to 10", rules={"tied-group": "fix"})
    assert exact["kl"] and shown.bare.steps[2]["policy_loss"] != pytest.approx(exact["policy_loss"], abs=0.1)
    assert shown.result.steps[2]["policy_loss"] == pytest.approx(exact["policy_loss"], abs=1e-5)


@long_tail
@pytest.mark.parametrize(
    ("label", "estimator"), [("0.5", "group_norm"), ("0.7", "dr_grpo"), ("0.7", "reinforce_baseline")]
)
def test_ties_that_come_out_as_0(label, estimator):
    untouched(one_step(f"{label} all", algo__advantage__estimator=estimator, **EIGHT))


def test_ten_steps_of_zeros():
    flags = {"rollout__batch_size": 1, "train__batch_size": 4}
    shown = prove(in_one_process(every_row("0 all", size=10), **flags), "no-signal", "warn", "10 steps in a row")
    assert not shown.bare.has_moved


@pytest.mark.parametrize(
    ("label", "phrase"),
    [
        ("None", "None"),
        pytest.param("two all", "type list", marks=long_tail),
        pytest.param("text", "type str", marks=long_tail),
        ("bare all", "a value of type float, not a dict with the key 'rewards'"),
        pytest.param("wrong key all", "keys are 'reward'", marks=long_tail),
    ],
)
def test_a_reward_that_is_no_number(label, phrase):
    shown = prove(in_one_process(every_row(label, size=4)), "malformed-reward", "raise", phrase)
    assert isinstance(shown.bare, Crash) and len(shown.findings) == 1


@long_tail
@WITH_EXECUTORS
def test_an_agent_that_gives_no_reward():
    from openrlhf.utils.agent import SingleTurnAgentExecutor

    real = SingleTurnAgentExecutor.execute

    async def execute(self, **request):
        self.reward_endpoints = []
        return await real(self, **request)

    with mock.patch.object(SingleTurnAgentExecutor, "execute", execute):
        shown = prove(one_step(**AGENT), "malformed-reward", "raise", "16 of 16", flag("train.agent_func_path"))
    assert shown.bare.is_a(ValueError, "reward_model_group is required")


@WITH_EXECUTORS
@pytest.mark.parametrize(
    ("label", "place"),
    [("raise", r"KeyError at reward.py:\d+ in score"), ("timeout", "TimeoutError in reward_func of reward.py")],
)
def test_a_reward_function_that_raises(label, place):
    shown = prove(one_step(label), "failed-rollout", "raise", "1 of 4 samples")
    assert shown.bare.is_a(AttributeError, "'NoneType' object")
    assert re.search(place, shown.finding.message) and "Door" not in shown.finding.message


@WITH_EXECUTORS
def test_a_reward_server_that_does_not_answer():
    nobody = f"http://127.0.0.1:{proof.free_port()}/reward"
    real_sleep = asyncio.sleep
    with mock.patch.object(asyncio, "sleep", lambda seconds: real_sleep(0)):  # between its five attempts
        prove(one_step(reward__remote_url=nobody), "failed-rollout", "raise", "4 of 4", "RuntimeError", "_post_request")


@WITH_EXECUTORS
def test_a_failed_reward_that_the_users_executor_turns_into_0():
    shown = prove(one_step("raise", "raise", **AGENT), "failed-rollout", "warn", "your executor chose their reward")
    assert shown.result.has_moved and shown.finding.count == 2


@WITH_EXECUTORS
def test_a_key_that_only_one_row_logs():
    shown = prove(one_step("key"), "ragged-column", "fix", "'timeout'")
    assert shown.bare.is_a(ValueError, "does not match batch_size")
    assert shown.result.steps[1]["timeout"] == 1.0
    assert proof.bits(shown.result.weights) == proof.bits(one_step()().weights)


@long_tail
@WITH_EXECUTORS
def test_keys_that_differ_by_task_get_their_own_means():
    flags = {"rollout__micro_batch_size": 1, "train__micro_batch_size": 1}
    shown = prove(one_step("other task all", **flags), "ragged-column", "fix", "'passed'")
    assert shown.bare.steps[1]["passed"] == 0.75 / 4
    assert (shown.result.steps[1]["passed"], shown.result.steps[1]["accuracy"]) == (0.75, 0.25)


@long_tail
@WITH_EXECUTORS
def test_logs_that_are_no_numbers():
    shown = prove(one_step("None log"), "ragged-column", "fix", "'accuracy'")
    assert isinstance(shown.bare, Crash) and shown.result.steps[1]["accuracy"] == 0.25
    assert isinstance(prove(one_step("text log"), "malformed-reward", "raise", "'answer'", "str").bare, Crash)


@WITH_EXECUTORS
def test_one_empty_response_only_warns():
    shown = prove(one_step("empty", **AGENT), "empty-response", "warn", "1 of 16 responses")
    assert math.isnan(shown.bare.steps[1]["kl"]) and shown.bare.is_finite


@long_tail
@WITH_EXECUTORS
@pytest.mark.parametrize(("data", "micro"), [(every_row("empty all", size=4), 4), (rows("empty", size=4), 1)])
def test_a_micro_batch_with_no_token(data, micro):
    shown = prove(in_one_process(data, train__micro_batch_size=micro, **AGENT), "empty-response", "raise")
    assert shown.bare.is_a(ZeroDivisionError)


@long_tail
@WITH_EXECUTORS
def test_an_empty_response_makes_an_adaptive_kl_coefficient_nan():
    flags = AGENT | {"algo__kl__init_coef": 0.01, "algo__kl__target": 0.1, "train__num_episodes": 2}
    shown = prove(one_step("empty", **flags), "empty-response", "raise", flag("algo.kl.target"))
    assert math.isnan(shown.bare.steps[2]["return"])


def test_a_maker_that_cleans_its_rewards_first():
    class Cleaning(RemoteExperienceMaker):
        def compute_advantages_and_returns(self, experiences):
            for part in experiences:
                part.rewards = part.rewards.nan_to_num(-1.0)
            return super().compute_advantages_and_returns(experiences)

    with mock.patch("openrlhf.trainer.ppo_trainer.RemoteExperienceMaker", Cleaning):
        assert untouched_in_every_mode(one_step("NaN", ds__zero_stage=3)).is_finite


def test_a_patch_that_cleans_them_later_gets_only_a_warning():
    real = experience_maker.compute_reward

    def compute_reward(rewards, *args, **kwargs):
        return real(rewards.nan_to_num(), *args, **kwargs)

    with mock.patch.object(experience_maker, "compute_reward", compute_reward):
        shown = prove(one_step("NaN", ds__zero_stage=3), "non-finite-reward", "warn", "your own compute_reward")
    assert shown.result.is_finite


def test_a_maker_with_its_own_estimator_is_named():
    class Constant(RemoteExperienceMaker):
        def compute_advantages_and_returns(self, experiences):
            for part in experiences:
                part.advantages = part.returns = part.action_mask.float()
                part.info["return"] = part.rewards
            return experiences

    with mock.patch("openrlhf.trainer.ppo_trainer.RemoteExperienceMaker", Constant):
        run = proof.guarded(in_one_process(rows()))
    assert not run.findings and run.result.has_moved
    assert len(run.printed) == 1 and "Constant is only partly guarded" in run.printed[0]
