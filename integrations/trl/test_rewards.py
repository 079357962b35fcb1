import asyncio
import itertools
import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from integrations import proof
from integrations.proof import needs, prove, untouched
from integrations.trl import rig
from integrations.trl.rig import GROUP_TRAINERS, PROMPTS, VERSION, constant, returning, scored

UNSCALED = {"GRPO": {"scale_rewards": "none" if VERSION >= (0, 22) else False}, "RLOO": {}}
HAS_ONLINE_DPO_FUNCTIONS = VERSION >= (0, 23)


@pytest.mark.parametrize("name", GROUP_TRAINERS)
@pytest.mark.parametrize("infinity", [math.inf, -math.inf])
def test_an_infinite_reward_gives_its_group_no_advantage(name, infinity):
    settings = {"per_device_train_batch_size": 8, **UNSCALED[name]}
    rest = [1.0, 2.0, 3.0, 0.0, 1.0, 0.5, 4.0]
    shown = prove(scored(name, [infinity, *rest], **settings), "non-finite-reward", "fix", "'score'", "row 0")
    assert not shown.bare.finite
    assert shown.result.finite
    assert proof.bits(shown.result) == proof.bits(scored(name, [0.0] * 4 + rest[3:], **settings)())


@pytest.mark.parametrize("name", GROUP_TRAINERS)
def test_an_infinite_penalty_beside_a_second_function(name):
    functions = [returning([-math.inf, -5.0, -3.0, -4.0]), returning([1.0] * 4)]
    shown = prove(lambda: rig.advantages(name, functions), "non-finite-reward", "fix", "1 group (4 rows)")
    assert shown.result.tolist() == [0.0] * 4


def test_a_finding_gives_the_step_and_the_row_of_the_dataset():
    def score(prompts, **_):
        return [math.inf if prompt == PROMPTS[5]["prompt"] else float(row % 2) for row, prompt in enumerate(prompts)]

    shown = prove(steps("GRPO", 8, score), "non-finite-reward", "fix", "dataset row 5")
    assert f"step {shown.finding.details['step']};" in shown.finding.message
    assert shown.finding.details["source_rows"] == [5]


@pytest.mark.parametrize("name", GROUP_TRAINERS)
@pytest.mark.parametrize("bad", [math.inf, *proof.long_tail(math.nan), None])
def test_five_steps_with_no_usable_reward_stop_the_run(name, bad):
    error = proof.guarded(steps(name, 8, returning([bad] * 2))).result.error
    assert error.rule == "non-finite-reward"
    assert "5 steps in a row" in str(error) and "step 5" in str(error)
    assert proof.guarded(steps(name, 4, returning([bad] * 2))).result.steps == 4


def test_strict_mode_stops_at_an_infinite_reward():
    assert proof.guarded(scored("GRPO", [math.inf, 1, 2, 3]), "strict").result.error.rule == "non-finite-reward"


@pytest.mark.parametrize(
    "action",
    [
        scored("GRPO", [math.nan, None, 2, 3]),
        scored("GRPO", torch.tensor([[0.0], [1.0], [2.0], [3.0]]).unbind()),
        scored("GRPO", lambda **_: np.arange(4.0)),
        scored("GRPO", lambda **_: (float(number) for number in range(4))),
        scored("GRPO", [returning([0, 1, 2, 3]), returning([math.inf] * 4)], reward_weights=[1.0, 0.0]),
        *[scored("RLOO", [math.inf, 1, 2, 3], reward_clip_range=(-5, 5))] * ("RLOO" in GROUP_TRAINERS),
    ],
)
def test_rewards_that_trl_handles(action):
    assert untouched(action).finite


@pytest.mark.parametrize("name", [*GROUP_TRAINERS, *["OnlineDPO"] * HAS_ONLINE_DPO_FUNCTIONS])
@pytest.mark.parametrize(
    ("rewards", "phrase"),
    [(None, "got None for 4"), ([[0.0], [1.0], [2.0], [3.0]], "type list"), ([1.0] * 3, "got 3 rewards for 4")],
)
def test_malformed_rewards(name, rewards, phrase):
    online_dpo = rig.training(name, PROMPTS, given={"reward_funcs": returning(rewards)}, max_steps=1)
    prove(
        online_dpo if name == "OnlineDPO" else scored(name, returning(rewards)),
        "malformed-reward",
        "raise",
        phrase,
        "'score'",
    )


@pytest.mark.parametrize("name", GROUP_TRAINERS)
@pytest.mark.parametrize("place", [0, 1])
def test_a_single_reward_which_older_releases_spread_over_the_batch(name, place):
    functions = [rig.alternating]
    functions.insert(place, returning([1.0]))
    prove(scored(name, functions), "malformed-reward", "raise", "got 1 reward for 4", "'score'")


def test_a_reward_functions_own_exception_is_not_blamed_on_its_result():
    run = proof.guarded(scored("GRPO", [returning([0, 1, 2, None]), lambda **_: {}["theirs"]]))
    assert run.result.is_a(KeyError)
    assert run.findings == []


def test_seven_equal_rewards():
    action = scored("GRPO", [100.1] * 7, group=7)
    assert prove(action, "tied-group", "warn", "7 responses", "0.07").bare.moved
    assert not prove(action, "tied-group", "fix", rules="tied-group=fix").result.moved
    assert not untouched(scored("GRPO", [1.0] * 7, group=7), allow=["frozen-weights"]).moved


@needs(VERSION >= (0, 27), "multi_objective_aggregation")
def test_the_advice_on_a_tie_fits_the_aggregation():
    assert "scale_rewards=False" in proof.guarded(scored("GRPO", [100.1] * 7, group=7)).findings[0].message
    rewards = returning([100.1] * 7 + [float(row) for row in range(7)])
    settings = {"multi_objective_aggregation": "normalize_then_sum", "per_device_train_batch_size": 14}
    shown = prove(scored("GRPO", rewards, group=7, **settings), "tied-group", "warn")
    assert "scale_rewards" not in shown.finding.message


def steps(name, count, reward, **settings):
    return rig.training(name, PROMPTS, given={"reward_funcs": reward}, max_steps=count, **settings)


@pytest.mark.parametrize(
    "name", ["GRPO", *proof.long_tail(*GROUP_TRAINERS[1:]), *["OnlineDPO"] * HAS_ONLINE_DPO_FUNCTIONS]
)
def test_constant_rewards(name):
    assert prove(steps(name, 11, constant), "no-signal", "warn", "10 steps", "same reward").finding.count == 2
    untouched(steps(name, 9, constant), allow=["frozen-weights"])


def test_one_step_with_a_signal_ends_the_streak():
    def action():
        calls = []

        def score(completions, **_):
            calls.append(None)
            return rig.alternating(completions) if len(calls) == 6 else constant(completions)

        return steps("GRPO", 12, score)()

    untouched(action)


def test_every_completion_cut_and_masked():
    action = steps("GRPO", 10, rig.alternating, mask_truncated_completions=True)
    assert not prove(action, "no-signal", "warn", "max_completion_length").bare.moved


@needs(VERSION >= (1, 20), "SDPO that runs on a CPU")
def test_an_infinite_reward_in_sdpo():
    def rewards():
        trainer = rig.build("SDPO", PROMPTS, given={"reward_funcs": returning([math.inf, 1.0])})
        return trainer._calculate_rewards([{}] * 2, ["a"] * 2, ["b"] * 2, [[1]] * 2)

    shown = prove(rewards, "non-finite-reward", "fix")
    assert shown.result.isnan().all()


@needs(VERSION >= (1, 20), "AsyncGRPO")
def test_async_grpo():
    """Its loop needs a vLLM server, so its scoring methods are called directly."""
    from trl.trainer.async_grpo_trainer import AsyncRolloutLoop

    def advantages(rewards):
        loop = object.__new__(AsyncRolloutLoop)
        vars(loop).update(reward_funcs=[returning(rewards)], reward_func_names=["score"], _env_reward_types=[])
        texts = dict.fromkeys(("prompts", "completions", "completions_ids"), ("", "", ""))
        group = SimpleNamespace(reward_kwargs={}, rollout_rewards=[None] * 3, **texts)
        by_function = asyncio.run(loop._calculate_rewards(group))
        return loop.compute_advantages(SimpleNamespace(rewards=by_function[0]))

    shown = prove(lambda: advantages([math.inf, 0.0, 1.0]), "non-finite-reward", "fix")
    assert np.isnan(shown.bare).all()
    assert shown.result.tolist() == [0, 0, 0]
    prove(lambda: advantages(None), "malformed-reward", "raise")
    untouched(lambda: advantages([2.0, 0.0, 1.0]))


def by_step(rewards_at):
    """A reward function whose answer for a group of two depends on the step."""

    def action(steps):
        calls = itertools.count(1)
        given = {"reward_funcs": lambda completions, **_: rewards_at(next(calls))}
        return rig.training("GRPO", rig.PROMPTS, given=given, max_steps=steps)()

    return action


def test_a_judge_that_is_down_for_six_steps():
    action = by_step(lambda step: [None, None] if 3 <= step <= 8 else [0.0, 1.0])
    assert prove(lambda: action(10), "non-finite-reward", "warn", "5 steps in a row").result.steps == 10


def test_a_task_that_is_mastered():
    action = by_step(lambda step: [0.0, 1.0] if step <= 20 else [1.0, 1.0])
    untouched(lambda: action(32), allow=["no-signal"], quiet=True)
    summary = proof.summary(lambda: action(32))
    assert "guarded and clean" in summary and "the task looks mastered" in summary
