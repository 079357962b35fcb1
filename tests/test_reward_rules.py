"""The rules about rewards, on events made by hand: each fault, and the healthy batches that resemble it."""

import math

import pytest

from rlguard.events import EarlyRollouts, Rollouts
from rlguard.rules.repairs import Remedy
from rlguard.rules.rewards import no_signal, non_finite_reward, tied_group

NAN, INF = math.nan, math.inf


def faults(rule, *batches):
    """Each batch is a step: the event's fields, with two rows in a group."""
    memory, found = [rule.check.remembers()] if rule.check.remembers else [], []
    for step, fields in enumerate(batches):
        groups = [row // 2 for row in range(len(fields["rewards"]))]
        kind = EarlyRollouts if rule is non_finite_reward else Rollouts
        event = kind(**{"step": step, "groups": groups, "baseline": "group"} | fields)
        found += rule.check.find(event, *memory)
    return found


def test_a_non_finite_reward_spoils_exactly_its_group():
    (fault,) = faults(non_finite_reward, {"rewards": [1, INF, 2, -INF, 0, 3], "groups": "abcbab"})
    assert (fault.rows, fault.repair.rows, fault.repair.remedy) == ([1, 3], [1, 3, 5], Remedy.LEAVE_OUT)


@pytest.mark.parametrize(
    "fields",
    [
        {"rewards": [1e308, 1e308]},
        {"rewards": [NAN, 1], "unscored": [True, False]},
        {"rewards": [-INF, 1], "baseline": "own", "advantages": [-1, 1]},
        {"rewards": [0, 1], "kl_terms": [0.5, -0.5]},
    ],
)
def test_rewards_that_are_no_fault(fields):
    assert faults(non_finite_reward, *[fields] * 6) == []


@pytest.mark.parametrize(
    ("advantages", "remedy"),
    [
        ([NAN, NAN, -1, 1], Remedy.ZERO),
        ([3e38, 0, -1, 1], Remedy.ZERO),
        ([NAN] * 4, Remedy.LEAVE_OUT),
        ([0, 0, -1, 1], None),
    ],
)
def test_an_own_estimator_is_judged_by_its_result(advantages, remedy):
    (fault,) = faults(non_finite_reward, {"rewards": [INF, 0, 0, 1], "baseline": "own", "advantages": advantages})
    assert (fault.repair and fault.repair.remedy) == remedy


def test_only_the_function_that_counts_is_blamed():
    functions = {"sound": [0, 1], "muted": [INF, INF], "broken": [-INF, 0]}
    fields = {"rewards": [-INF, 1], "rewards_by_function": functions, "reward_weights": {"muted": 0}}
    assert faults(non_finite_reward, fields)[0].cause == "the reward function 'broken' returned an infinity or NaN"


def test_a_kl_term_that_is_not_finite_names_the_model_and_asks_for_no_repair():
    (fault,) = faults(non_finite_reward, {"rewards": [0, 1], "kl_terms": [NAN, 0]})
    assert (fault.rows, fault.repair, fault.default) == ([0], None, "warn")
    assert "model" in fault.cause and "reward function" not in fault.cause + fault.fix


@pytest.mark.parametrize(
    "useless", [{"rewards": [NAN, NAN]}, {"rewards": [INF, 0, 1, NAN]}, {"rewards": [NAN] * 2, "unscored": [True] * 2}]
)
def test_five_steps_with_no_usable_group_stop_the_run(useless):
    def stops(*batches):
        return [each.what for each in faults(non_finite_reward, *batches) if getattr(each, "default", "") == "raise"]

    assert stops(*[useless] * 5) == ["5 steps in a row had no usable reward"]
    assert stops(*[useless] * 4, {"rewards": [NAN, 0, 0, 1]}, *[useless] * 4) == []
    assert stops(*[useless | {"training": False}] * 9) == stops(*[useless | {"other_signal": True}] * 9) == []
    assert stops(*[useless | {"step": 7}] * 9) == []


NOISY = {"rewards": [0.7, 0.7, 0, 1], "advantages": [0.05, 0.05, -1, 1]}


def test_a_tied_group_names_only_a_setting_that_would_help():
    (fault,) = faults(tied_group, NOISY | {"names": {"no_scaling": "scale=False"}})
    assert (fault.rows, fault.repair.rows) == ([0, 1], [0, 1]) and fault.fix.endswith(", or scale=False")
    assert faults(tied_group, NOISY)[0].fix == "set RLGUARD_RULES=tied-group=fix"


@pytest.mark.parametrize(
    "fields",
    [
        {"advantages": [1e-7, 1e-7, -1, 1]},
        {"baseline": "batch"},
        {"baseline": "own"},
        {"kl_in_reward": True},
        {"groups": "abcd"},
        {"scales_each_function": True, "rewards_by_function": {"a": [0.7, 0, 0, 1], "b": [0, 0.7, 0, 0]}},
    ],
)
def test_equal_rewards_whose_advantage_is_no_fault(fields):
    assert faults(tied_group, NOISY | fields) == []


FLAT = {"rewards": [1, 1, 0, 0]}


@pytest.mark.parametrize(
    "flat",
    [
        FLAT,
        {"rewards": [1, 1, NAN, 0]},
        {"rewards": [1] * 4, "baseline": "batch"},
        FLAT | {"baseline": "own", "advantages": [0] * 4},
        {"rewards": [0, 1], "all_masked": True, "names": {"max_length": "a", "mask_truncated": "b"}},
    ],
)
def test_no_signal_needs_ten_whole_steps_in_a_row(flat):
    assert [fault.what[:8] for fault in faults(no_signal, *[flat] * 11)] == ["10 steps", "11 steps"]
    assert faults(no_signal, *[flat] * 9, {"rewards": [0, 1]}, *[flat] * 9) == []
    assert faults(no_signal, *(flat | {"step": batch // 4} for batch in range(36))) == []


@pytest.mark.parametrize(
    "fields",
    [
        {"rewards": [1, 1, 0, 1]},
        {"baseline": "batch"},
        {"groups": "abcd"},
        {"baseline": "own", "advantages": [1, 0, 0, 0]},
        {"other_signal": True},
        {"users_code": "compute_loss"},
        {"rewards": [1, NAN], "unscored": [False, True]},
    ],
)
def test_steps_that_may_have_a_signal(fields):
    assert faults(no_signal, *[FLAT | fields] * 12) == []


def test_a_streak_starts_again_with_the_step_numbers():
    assert faults(no_signal, *(FLAT | {"step": step} for step in [*range(9), *range(9)])) == []


UNSCORED, SCORED = {"rewards": [NAN, NAN], "unscored": [True, True]}, {"rewards": [0.0, 1.0]}


@pytest.mark.parametrize(
    ("batches", "actions"),
    [
        ([UNSCORED] * 5, ["raise"]),
        ([SCORED, *[UNSCORED] * 6, SCORED, *[UNSCORED] * 4], ["warn"] * 2),
        ([SCORED, *[UNSCORED] * 50], ["warn"] * 45 + ["raise"]),
        ([UNSCORED | {"step": step} for step in range(100, 106)], ["warn"] * 2),
    ],
    ids=["never usable", "an outage", "a long outage", "resumed in an outage"],
)
def test_a_judge_that_is_down(batches, actions):
    assert [fault.default for fault in faults(non_finite_reward, *batches)] == actions
