"""The rules and helpers behind the RL loops, on plain data."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlguard.adapters.datasets import _long_rows
from rlguard.core import failures
from rlguard.events import Division, Setup, Tokens
from rlguard.rules.data import batch_stride
from rlguard.rules.lifecycle import zero_steps
from rlguard.rules.rewards import failed_rollout
from rlguard.rules.tokens import cut_text, no_loss_tokens

SIZES = st.integers(1, 40)


def faults(check, event):
    return list(check.find(event))


@given(SIZES, SIZES, st.integers(1, 8), SIZES)
def test_every_size_that_is_suggested_works_and_is_the_nearest(batch, samples, ranks, micro):
    sizes = {"batch": batch, "n": samples, "ranks": ranks, "micro": micro}
    splits = [
        Division(("batch", "n"), ("ranks", "micro"), "it dies", True, ("batch", "micro")),
        Division(("batch",), ("ranks",)),
    ]

    def works(name, value):
        changed = sizes | {name: value}
        whole = name == "micro" or changed["batch"] % ranks == 0
        return whole and changed["batch"] * samples % (ranks * changed["micro"]) == 0

    found = faults(batch_stride.check_divisions, Setup(sizes=sizes, divisions=splits))
    assert len(found) == (not works("micro", micro))
    for name, values in found[0].details["nearest"].items() if found else ():
        between = range(min(*values, sizes[name]), max(*values, sizes[name]) + 1)
        assert [value for value in between if works(name, value)] == values


def test_a_split_that_stops_the_run_is_reported_first():
    splits = [
        Division(("a",), ("b",), "rows are dropped", False, ("a",)),
        Division(("a",), ("c",), "it dies", True, ("a",)),
    ]
    found = faults(batch_stride.check_divisions, Setup(sizes={"a": 7, "b": 2, "c": 3}, divisions=splits))
    assert [(fault.default, fault.fix) for fault in found] == [
        ("raise", "set a to 6 or 12"),
        ("warn", "set a to 6 or 12"),
    ]


@pytest.mark.parametrize(
    ("steps", "rows", "said"), [(0, 3, "one step needs 4"), (0, 5, "0 optimizer steps"), (1, 3, ""), (None, 3, "")]
)
def test_a_setup_with_no_step(steps, rows, said):
    setup = Setup(steps=steps, dataset_size=rows, samples_per_row=4, batch_size=15, names={"batch_size": "batch"})
    assert [said in fault.what for fault in faults(zero_steps.check, setup)] == [True] * bool(said)


def test_a_sample_of_batches_says_nothing_that_the_survey_has_said():
    fields = {"loss_mask": [[False] * 2, [True]], "cut": [True, False], "limit": 2, "names": {"max_length": "length"}}
    for check in (no_loss_tokens.check_sample, cut_text.check):
        assert [(fault.rows, fault.default) for fault in faults(check, Tokens(**fields))] == [([0], None)]
        assert not faults(check, Tokens(**fields, masks_are_known=True, cuts_are_known=True))


def test_a_short_row_without_loss_is_not_put_down_to_the_limit():
    (fault,) = faults(no_loss_tokens.check_sample, Tokens(loss_mask=[[False]], limit=2, names={"max_length": "length"}))
    assert "length" not in fault.cause + fault.fix


def test_failures_are_counted_by_cause():
    fault = failed_rollout.found(["a", "b", "b"], 16, "they were dropped", fatal=False)
    assert (fault.what, fault.cause, len(fault.samples)) == (
        "3 of 16 samples failed; they were dropped",
        "b (2 times), a",
        3,
    )


@given(st.lists(st.tuples(SIZES, SIZES)), SIZES)
def test_the_search_finds_exactly_the_long_rows_of_a_small_dataset(rows, limit):
    found = _long_rows.search((tokens + slack for tokens, slack in rows), limit, lambda row: rows[row][0] > limit)
    assert found == _long_rows.Search([row for row, (tokens, _) in enumerate(rows) if tokens > limit], complete=True)


@pytest.mark.parametrize(("too_long", "most"), [(False, _long_rows.FITTING_IN_A_ROW), (True, _long_rows.MOST_TRIED)])
def test_the_search_tokenises_a_bounded_number_of_rows_the_largest_first(too_long, most):
    tried = []
    found = _long_rows.search(range(100_000), 10, lambda row: tried.append(row) or too_long)
    assert tried == list(range(99_999, 99_999 - most, -1)) and not found.complete


@given(st.text())
def test_no_text_has_more_tokens_than_its_bound(text):
    assert _long_rows.most_tokens([{"content": text}]) > _long_rows.most_tokens(text) > len(text.encode())


def caught(action):
    try:
        action()
    except Exception as error:
        return error


def test_a_failure_is_placed_in_the_users_code_and_without_its_text():

    described = failures.describe(caught(lambda: json.loads("secret")))
    assert described.startswith("JSONDecodeError at test_loop_rules.py:") and "secret" not in described


def test_a_traceback_inside_the_text_of_a_remote_error_is_no_place():
    cause = RuntimeError('the sandbox said\n  File "secret.py", line 1, in answer\n')
    text = f'ray::Worker\n  File "/jobs/reward.py", line 7, in score\n    run()\nRuntimeError: {cause}'
    remote = type("RayTaskError", (Exception,), {})(text)
    remote.cause = cause
    assert failures.describe(remote) == "RuntimeError at reward.py:7 in score"


def test_a_remote_timeout_has_lost_its_traceback_and_is_placed_by_what_waited_for_it():
    def wait_for_reward():
        remote = type("RayTaskError", (Exception,), {})("ray::Worker\nTimeoutError")
        remote.cause = TimeoutError()
        raise remote

    assert failures.describe(caught(wait_for_reward), {"wait_for_reward": "score"}) == "TimeoutError in score"
