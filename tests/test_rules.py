"""The rules' own logic, on plain data."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from integrations import generate_docs
from rlguard import supported
from rlguard.adapters.datasets import _cells
from rlguard.cli import explain
from rlguard.events import Dataset
from rlguard.patch import registry
from rlguard.rules.catalogue import RULES
from rlguard.rules.data import batch_stride, identical_pair
from rlguard.rules.rewards import generation_order, malformed_reward, resampling

DUPLICATE, CUT = identical_pair.DUPLICATE, identical_pair.cut("max_length", 8)
RELEASED_RULES = """empty-batch malformed-batch dtype-mismatch generation-failed ragged-column identical-pair
batch-stride generation-order dropped-rows empty-dataset zero-steps malformed-row no-loss-tokens non-finite-reward
malformed-reward empty-response tied-group no-signal resampling"""


def test_released_rule_names_stay_and_each_has_a_guard():
    guarded = {rule for package in supported.PACKAGES for each in registry.bindings_of(package) for rule in each.rules}
    assert set(RELEASED_RULES.split()) <= set(RULES) == guarded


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
    generation_order.check(["req_10", "req_9", "req_2"], orders.append).repair.plan()
    assert orders == [["req_2", "req_9", "req_10"]]
    assert generation_order.check(["req_9", "req_10"], orders.append) is None
    assert generation_order.check(["req_1", "req_0", "req_0__child#0"], orders.append) is None


def test_copies_of_a_group_get_their_own_ids():
    assert resampling.check_ids(list("aaba"), list).repair.plan() == ["a", "a#1", "b", "a#2"]
    assert resampling.check_ids(list("ab"), list) is None


@pytest.mark.parametrize(
    ("pairs", "what", "cause", "fix"),
    [
        ({1: DUPLICATE}, "on both sides", "chosen and rejected have the same tokens", "remove these duplicates"),
        ({1: CUT}, "after truncation", "they do not differ within the 8 tokens", "raise max_length"),
        ({1: CUT, 2: DUPLICATE, 3: CUT}, "on both sides", "in 2, they", "raise max_length; remove these duplicates"),
    ],
)
def test_duplicates_are_told_from_pairs_that_were_cut(pairs, what, cause, fix):
    (fault,) = identical_pair.check.find(Dataset(length=8, identical=pairs))
    assert fault.what.endswith(what) and fault.cause.startswith(cause) and fault.fix == fix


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
        ([{"from": "human", "value": "hi"}], "has ShareGPT's keys 'from' and 'value'"),
        ([{"speaker": "user", "content": "hi"}], "has a message with no 'role'"),
        ([{"role": "user", "content": None}], "has a message with no 'content'"),
    ],
)
def test_chat_problems(value, problem):
    assert getattr(_cells.chat_problem(value), "cause", None) == problem


def test_the_generated_docs_are_current():
    assert [path.name for path, text in generate_docs.generated() if path.read_text(encoding="utf-8") != text] == []


@pytest.mark.parametrize("name", RULES)
def test_each_rule_has_its_page(name):
    page = explain.sections(RULES[name])
    assert list(page)[:4] == ["What goes wrong", "Why it matters", "What rlguard does", "What to change"]
    assert set(list(page)[4:]) <= {"Limits", "Upstream reports"} and all(page.values())
