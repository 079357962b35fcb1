"""The rules' own logic, on plain data."""

import ast
import math
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import rlguard
from integrations import generate_docs
from rlguard import guards
from rlguard.rules import (
    batch_stride,
    generation_order,
    malformed_reward,
    malformed_row,
    no_signal,
    non_finite_reward,
    resampling,
)
from rlguard.rules.catalogue import RULES
from rlguard.runtime import registry

RELEASED_RULES = """empty-batch malformed-batch dtype-mismatch generation-failed ragged-column identical-pair
batch-stride generation-order dropped-rows empty-dataset zero-steps malformed-row no-loss-tokens non-finite-reward
malformed-reward empty-response tied-group no-signal resampling"""


def test_released_rule_names_stay_and_each_has_a_guard():
    guarded = {
        rule.name for package in guards.PACKAGES for each in registry.bindings_of(package) for rule in each.guard.rules
    }
    assert set(RELEASED_RULES.split()) <= set(RULES) == guarded


def test_rules_import_neither_guards_nor_the_runtime_nor_a_framework():
    imported = set()
    for path in (Path(rlguard.__file__).parent / "rules").glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, (ast.Import, ast.ImportFrom)):
                imported |= {getattr(node, "module", None) or alias.name for alias in node.names}
    outside = {name.partition(".")[0] for name in imported if not name.startswith("rlguard.rules")}
    assert outside <= {"collections", "dataclasses", "math", "numbers", "re", "typing"}


@given(st.integers(1, 64), st.lists(st.integers(1, 16), min_size=1, max_size=3), st.integers(1, 16))
def test_the_suggested_batch_size_is_the_nearest_that_shards_evenly(prompts, sizes, samples):
    fault = batch_stride.check(prompts, dict(enumerate(sizes)), samples, loss_is_fatal=False, settings=("a", "b", "c"))
    valid = [batch for batch in range(1, 4200) if all(batch * samples % size == 0 for size in sizes)]
    if prompts in valid:
        assert fault is None
    else:
        assert fault.details["nearest"] == min(valid, key=lambda batch: abs(batch - prompts))
        assert (fault.default == "raise") == (prompts < valid[0])


def test_results_are_sorted_by_number_and_unknown_ids_are_left_alone():
    orders = []
    generation_order.check(["req_10", "req_9", "req_2"], orders.append).repair.apply()
    assert orders == [["req_2", "req_9", "req_10"]]
    assert generation_order.check(["req_9", "req_10"], orders.append) is None
    assert generation_order.check(["req_1", "req_0", "req_0__child#0"], orders.append) is None


def test_a_non_finite_reward_spoils_exactly_its_group():
    spoiled = []
    fault = non_finite_reward.check_groups([1, math.inf, 2, -math.inf, 0], "abcba", "f", spoiled.extend)
    fault.repair.apply()
    assert fault.rows == spoiled == [1, 3]
    assert non_finite_reward.check_groups([1e308, 1e308], "aa", "f", spoiled.extend) is None


def test_no_signal_needs_ten_whole_steps_in_a_row():
    streak = no_signal.Streak()
    assert not any(streak.observe(no_signal.TIED, step) for step in range(9) for _ in range(4))
    assert not streak.observe(None, 8) and not streak.observe(no_signal.TIED, 8)
    assert [bool(streak.observe(no_signal.TIED, step)) for step in range(9, 20)] == [False] * 9 + [True] * 2


def test_copies_of_a_group_get_their_own_ids():
    result = []
    resampling.check_ids(list("aaaabbaa"), 2, result.extend).repair.apply()
    assert result == ["a", "a", "a#1", "a#1", "b", "b", "a#2", "a#2"]
    assert resampling.check_ids(list("aabb"), 2, result.extend) is None
    assert resampling.check_ids(list("aaab"), 2, result.extend) is None


@pytest.mark.parametrize(
    ("returned", "wrong"), [([1, 2], False), (iter([]), False), ([1], True), (None, True), ("ab", True), (1.0, True)]
)
def test_reward_count(returned, wrong):
    assert bool(malformed_reward.check_count(returned, 2, "f")) == wrong


@pytest.mark.parametrize(
    ("value", "problem"),
    [
        ([{"role": "user", "content": ""}], None),
        ([{"role": "assistant", "content": None, "tool_calls": [{}]}], None),
        (None, "is null"),
        ("hi", "is not a list of messages"),
        ([], "has no messages"),
        ([{"from": "human", "value": "hi"}], "has a message with no 'role'"),
        ([{"role": "user", "content": None}], "has a message with no 'content'"),
    ],
)
def test_chat_problems(value, problem):
    assert malformed_row.chat_problem(value) == problem


def test_the_generated_docs_are_current():
    assert [path.name for path, text in generate_docs.generated() if path.read_text(encoding="utf-8") != text] == []
