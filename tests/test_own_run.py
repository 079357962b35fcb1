"""`rlguard.Run` on what a loop emits, which needs no torch. integrations/trl/test_own_loop.py gives it optimizers."""

import contextlib
import math
import sys

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import rlguard
from rlguard import Rollouts, Setup, Step, Tokens
from rlguard.adapters import _own_events


def found(*events, **settings):
    rlguard.install(**settings)
    with rlguard.Run() as run:
        for event in events:
            run.emit(event)
    return [(finding.rule, finding.action) for finding in rlguard.findings()]


def steps(count, **fields):
    return [Rollouts(step=step, **fields) for step in range(1, count + 1)]


@pytest.mark.parametrize(
    ("kind", "name", "meant"),
    [(Rollouts, "reward", "rewards"), (Tokens, "lossmask", "loss_mask"), (Step, "grad_norm", "gradient_norm")],
)
def test_a_misspelt_field_suggests_the_name(kind, name, meant):
    with pytest.raises(TypeError, match=f"{kind.__name__} has no field '{name}'; did you mean '{meant}'"):
        kind(**{name: 1})


def test_only_events_can_be_emitted():
    with pytest.raises(TypeError, match="not a dict"):
        rlguard.Run().emit({"rewards": [1.0]})


def test_with_rlguard_off_it_looks_at_nothing():
    class Untouchable:
        def __getattribute__(self, name):
            raise AssertionError(name)

    with rlguard.Run(Untouchable(), Untouchable(), Untouchable()) as run, run.phase("generation"):
        run.emit(Rollouts(rewards=lambda: 1 / 0))
    assert rlguard.findings() == []


def test_a_healthy_loop_is_quiet_and_imports_no_torch(capsys):
    assert found(*steps(30, rewards=[0, 1, 1, 1], groups="aabb", lengths=[1] * 4, entropy=0.3)) == []
    assert capsys.readouterr().err == "" and "torch" not in sys.modules


@pytest.mark.parametrize(
    ("fields", "is_flat"),
    [
        ({"rewards": [0, 0], "groups": [0, 0]}, True),
        ({"rewards": [0, 0], "groups": [0, 0], "advantages": [0, 0]}, True),
        ({"rewards": [0, 0], "groups": [0, 0], "advantages": [[0, 0.5], [0]]}, False),  # as from a critic
        ({"rewards": [0, 1], "groups": [0, 1]}, False),  # one response to each prompt, and no advantages to go by
        ({"rewards": [0, 0]}, False),
    ],
)
def test_no_signal_goes_by_what_it_is_given(fields, is_flat):
    assert found(*steps(12, **fields)) == ([("no-signal", "warn")] if is_flat else [])


@pytest.mark.parametrize("bad", [math.nan, math.inf, None])
def test_a_reward_that_is_not_finite_is_reported_with_its_phase(bad):
    rlguard.install()
    with rlguard.Run() as run, run.phase("scoring"):
        run.emit(Rollouts(step=3, rewards=[1.0, bad]))
    (finding,) = rlguard.findings()
    assert (finding.rule, finding.action, finding.details["phase"]) == ("non-finite-reward", "warn", "scoring")
    assert "test_own_run.py" in finding.message and "phase 'scoring'; step 3; batch row 1" in finding.message


def test_the_other_rules_and_the_users_judge_it_too():
    rlguard.rule("acme/entropy", on=Rollouts)(lambda each: each.entropy < 0.1 and rlguard.Fault("low"))
    by_function = {"format": [0, 0], "answer": [0, 1]}
    assert found(
        *steps(10, rewards=[0, 1], groups=[0, 0], rewards_by_function=by_function, entropy=0.01),
        Tokens(ids=[[1, 2]], loss_mask=[[0, 0]]),
        Step(absolute_gap=3.0),
    ) == [(rule, "warn") for rule in ("acme/entropy", "dead-reward", "no-loss-tokens", "policy-mismatch")]


def test_a_stop_comes_out_of_emit():
    with pytest.raises(rlguard.GuardError, match="non-finite-reward"):
        found(*steps(5, rewards=[math.nan] * 2, groups=[0, 0]))


@pytest.mark.parametrize(
    ("event", "reason"),
    [
        (Rollouts(rewards=[1, 2], groups=[0]), "rewards and groups have different numbers of rows"),
        (Rollouts(rewards=1.0), "its rewards is not a list"),
        (Rollouts(rewards=["a secret"]), "its rewards are not one number for each row"),
        (Rollouts(rewards=lambda: 1 / 0), "working out its rewards raised ZeroDivisionError"),
        (Tokens(ids=[1, 2]), "must hold a list for each row"),
        (Tokens(ids=[[1, 2]], loss_mask=[[1]]), "differ in length"),
    ],
)
def test_an_event_whose_fields_do_not_fit_is_named_once_and_the_loop_goes_on(capsys, event, reason):
    assert found(event, event, Rollouts(rewards=[math.nan])) == [("non-finite-reward", "warn")]
    printed = capsys.readouterr().err
    assert printed.count(reason) == 1 and "secret" not in printed


def test_a_bug_of_rlguards_costs_one_warning(monkeypatch, contained, capsys):
    monkeypatch.setattr(_own_events, "completed", lambda *_: 1 / 0)
    assert found(*steps(3, rewards=[1.0])) == []
    assert capsys.readouterr().err.count("stands down") == 1 and contained.pop()


FAULTY = {
    Rollouts: {
        "rewards": st.sampled_from([[0.7, 0.7], [math.nan, 1.0], [0, 1]]),
        "groups": st.sampled_from([[0, 0], [0, 1]]),
        "lengths": st.just([0, 2]),
        "ids": st.just([[], [1, 2]]),
        "advantages": st.sampled_from([[0, 0], [0.1, math.nan]]),
        "stop_reasons": st.just(["length"] * 2),
        "rewards_by_function": st.just({"a": [0, 0], "b": [None, None]}),
        "reward_weights": st.just({"a": 0}),
        "extra_scores": st.just({"c": [1, 1]}),
        "source_rows": st.just([4, None]),
        "all_masked": st.booleans(),
        "baseline": st.sampled_from(["group", "batch", "own"]),
    },
    Tokens: {
        "ids": st.just([[1, 1, 5], [1, 9, 4]]),
        "loss_mask": st.sampled_from([[[0, 0, 0]] * 2, [[0, 1, 1]] * 2]),
        "teaches": st.sampled_from(["answers", "rollouts", "text"]),
        **{name: st.just(number) for name, number in (("bos_id", 1), ("eos_id", 2), ("limit", 3))},
        "cut": st.just([True, False]),
        "stop_ids": st.just([2]),
    },
    Step: {
        **dict.fromkeys(("gradient_norm", "loss", "absolute_gap", "log_prob_gap"), st.sampled_from([2.0, math.inf])),
        "skipped": st.booleans(),
    },
    Setup: dict.fromkeys(("steps", "trainable", "dataset_size", "batch_size"), st.integers(0, 2)),
}


@pytest.mark.parametrize("kind", FAULTY)
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=60)
@given(data=st.data())
def test_no_rule_trips_over_a_field_that_is_not_given(contained, kind, data):
    event = kind(**data.draw(st.fixed_dictionaries({}, optional=FAULTY[kind])))
    with contextlib.suppress(rlguard.GuardError):
        found(*[event] * 11, mode="warn")
    rlguard.uninstall()
    assert contained == []
