"""The rules about steps and weights, on events made by hand, and what several rules make of one fault."""

import itertools
import math
import random
from types import SimpleNamespace

import pytest

import rlguard
from rlguard.adapters.torch import _gap
from rlguard.adapters.torch._rates import Rates
from rlguard.core import policy
from rlguard.core.channel import Channel
from rlguard.core.run import Run
from rlguard.events import EngineGap, Rollouts, Step, Weights
from rlguard.rules.base import Chain, Fault, Symptom
from rlguard.rules.learning import frozen_weights, non_finite_step, policy_mismatch
from rlguard.rules.rewards import dead_reward, no_signal


def faults(check, events):
    memory = [check.remembers()] if check.remembers else []
    return [
        (at, each) for at, event in enumerate(events, 1) for each in check.find(event, *memory) if type(each) is Fault
    ]


@pytest.mark.parametrize(
    ("fields", "default", "repaired"),
    [
        ({"can_skip": True, "skipped": False}, None, True),
        ({"skipped": True}, "warn", False),
        ({"skipped": False}, "raise", False),
        ({}, "warn", False),
    ],
    ids=["can be skipped", "was skipped", "cannot be skipped", "unknown"],
)
def test_what_becomes_of_a_bad_step(fields, default, repaired):
    ((_, fault),) = faults(non_finite_step.check, [Step(gradient_norm=math.inf, **fields)])
    assert (fault.default, bool(fault.repair)) == (default, repaired)


def test_a_huge_gradient_and_a_nan_loss_with_no_known_gradient_are_left_alone():
    assert not faults(non_finite_step.check, [Step(gradient_norm=1e30, loss=1e30), Step(loss=math.nan)] * 9)


def test_each_model_has_a_streak_of_its_own():
    steps = [Step(role="policy", gradient_norm=math.nan, skipped=True), Step(role="critic", gradient_norm=1.0)] * 5
    assert [at for at, fault in faults(non_finite_step.check, steps) if fault.default == "raise"] == [9]
    both = [Step(role=role, gradient_norm=math.nan, skipped=True) for role in ("policy", "critic")] * 4
    assert {fault.default for _, fault in faults(non_finite_step.check, both)} == {"warn"}


def test_a_streak_ends_with_its_call_of_train():
    steps = [Step(number=number, gradient_norm=math.nan, can_skip=True) for number in (1, 2, 3, 4)] * 2
    assert all(fault.repair for _, fault in faults(non_finite_step.check, steps))


@pytest.mark.parametrize(
    ("norm", "gradient", "words", "skips"),
    [
        (math.nan, "not finite", "gradient is not finite", True),
        (math.inf, None, "a value is infinite, or so large that the norm overflows", True),
        (math.inf, "huge", "its values are finite", True),
        (math.inf, "sound", "clipping has made it 0", False),
    ],
)
def test_the_gradient_is_judged_as_the_update_gets_it(norm, gradient, words, skips):
    ((_, fault),) = faults(non_finite_step.check, [Step(gradient_norm=norm, gradient=gradient, can_skip=True)])
    assert words in f"{fault.what} {fault.cause}" and bool(fault.repair) == skips
    assert ("not finite" in fault.what) == math.isnan(norm)


def test_a_gradient_that_the_user_has_mended_is_sound():
    assert not faults(non_finite_step.check, [Step(gradient_norm=math.nan, gradient="sound")] * 9)


@pytest.mark.parametrize(("skipped", "occasion", "warns"), [(9, "end", True), (8, "end", False), (9, "save", False)])
def test_a_loss_scaler_that_leaves_no_step(skipped, occasion, warns):
    weights = Weights(finite=True, steps=9, skipped=skipped, skipped_by_scaler=skipped, occasion=occasion)
    assert [fault.default for _, fault in faults(non_finite_step.check_weights, [weights])] == ["warn"] * warns


STILL = {"moved": False, "finite": True, "steps": 20, "full_rate_steps": 20, "highest_rate": 1e-5, "any_gradient": True}


@pytest.mark.parametrize(
    ("fields", "warns"),
    [
        ({}, True),
        ({"moved": None}, False),
        ({"full_rate_steps": 9}, False),
        ({"full_rate_steps": 1, "occasion": "end"}, True),
        ({"full_rate_steps": 1, "occasion": "save"}, False),
        ({"skipped": 20, "occasion": "end"}, False),
        ({"any_gradient": False}, True),
        ({"any_gradient": False, "from_rewards": True}, False),
        ({"any_gradient": False, "from_rewards": True, "steps": 200}, True),
        ({"highest_rate": 0, "base_rate": 1e-5, "from_rewards": True, "occasion": "end"}, False),
        ({"highest_rate": 0, "base_rate": 1e-5, "steps": 200}, True),
    ],
)
def test_when_a_standstill_counts(fields, warns):
    assert bool(faults(frozen_weights.check, [Weights(**STILL | fields)])) == warns


@pytest.mark.parametrize(
    ("base", "rates", "full"),
    [
        (4, [0, 1, 2, 4, 1], "00111"),
        (4, [0, 0, 1, 1], "0000"),
        (4, [1, 0.9, 0.8], "000"),
        (4, [0.1, 0.2, 0.15], "001"),
        (None, [1, 2, 3, 3], "1001"),
    ],
    ids=["warm-up and decay", "held for a batch", "resumed late", "a peak below the base", "no base"],
)
def test_when_the_warm_up_is_over(base, rates, full):
    seen, found = Rates(), ""
    for rate in rates:
        seen.note(SimpleNamespace(param_groups=[{"lr": rate, "initial_lr": base}, {"lr": 0}]))
        found += str(int(seen.is_full))
    assert found == full


def mismatches(gaps, **fields):
    steps = [EngineGap(log_prob_gap=mean, absolute_gap=size, **fields) for mean, size in gaps]
    return [at for at, _ in faults(policy_mismatch.check, steps)]


def test_gaps_that_working_runs_have():
    assert (
        not mismatches([(0.001, 0.1)] * 20) and not mismatches([(0.2, 0.9)] * 20) and not mismatches([(-0.6, 0.9)] * 9)
    )
    assert not mismatches([(0.001, 0.02), *[*[(0.1, 0.3)] * 4, (0.01, 0.1)] * 9])
    assert not mismatches([(step / 5, step / 5) for step in range(15, 40)], plain_sampling=False)
    assert not mismatches([(step / 3, step / 3) for step in range(20)], lagging=True)
    assert not mismatches([(math.nan, math.nan)] * 9)


@pytest.mark.parametrize("fields", [{}, {"plain_sampling": False}, {"lagging": True}])
@pytest.mark.parametrize("broken", [(0.6, 0.7), (None, 1.2)])
def test_a_broken_sync_is_named_at_step_2(fields, broken):
    assert mismatches([(0.01, 0.02), broken], **fields) == [2]


@pytest.mark.parametrize("stale", [(0.06, 0.2), (None, 0.4)])
def test_stale_weights_are_named_after_five_batches(stale):
    assert mismatches([(stale[0] and 0.001, 0.02), *[stale] * 5]) == [6]


@pytest.mark.parametrize(
    ("settings", "plain"),
    [
        ({"top_k": -1, "temperature": 0.7}, True),
        ({"top_k": 50}, False),
        ({"top_p": 0.9}, False),
        ({"temperature": 0.1}, False),
        ({"temperature": 1.3}, False),
    ],
)
def test_which_sampling_moves_the_engines_log_probs(settings, plain):
    assert _gap.is_plain(SimpleNamespace(**settings)) == plain


def batch(*live):
    rewards = [reward for each in live for reward in (0.0, float(each))]
    return Rollouts(rewards=rewards, groups=[row // 2 for row in range(len(rewards))], baseline="group")


@pytest.mark.parametrize("seed", range(10))
def test_one_prompt_a_step_with_a_third_of_the_groups_live(seed):
    draws = random.Random(seed)
    assert not faults(no_signal.check, [batch(True), *(batch(draws.random() < 1 / 3) for _ in range(2000))])


def test_a_collapse_is_reported_again_after_each_relapse():
    live, flat = [batch(*[True, False] * 8)] * 20, [batch(*[False] * 16)] * 11
    found = faults(no_signal.check, (live + flat) * 2)
    assert [(at, fault.variant) for at, fault in found] == [(30, ""), (31, ""), (61, "relapse 1"), (62, "relapse 1")]


def tied(*rewards):
    return Rollouts(
        rewards=[each for each in rewards for _ in "ab"], groups=sorted([*range(len(rewards))] * 2), baseline="group"
    )


@pytest.mark.parametrize(
    ("rewards", "mastered"),
    [([1.0] * 16, True), ([1.0] * 15 + [0.0], True), ([1.0, 0.0] * 8, False), ([0.5] * 16, False)],
    ids=["at the top", "but for one prompt", "half are always wrong", "in the middle"],
)
def test_a_mastered_task_is_routine(rewards, mastered):
    found = faults(no_signal.check, [batch(*[True] * 16)] * 20 + [tied(*rewards)] * 12)
    assert {(fault.routine, "mastered" in fault.what) for _, fault in found} == {(mastered, mastered)}


def test_a_collapse_after_mastery_and_a_reward_that_never_varied_are_not():
    found = faults(no_signal.check, [batch(*[True] * 16)] * 20 + [tied(*[1.0] * 16)] * 12 + [tied(*[0.0] * 16)] * 11)
    assert found[0][1].routine and not found[-1][1].routine
    assert not faults(no_signal.check, [tied(1.0, 1.0)] * 10)[0][1].routine


@pytest.mark.parametrize(("first", "words"), [(1, "the first 10 batches"), (21, "the 10 batches of steps 21 to 30")])
def test_a_constant_reward_is_given_with_its_steps(first, words):
    events = [Rollouts(step=first + at, groups=[0, 0], extra_scores={"format": [1.0, 1.0]}) for at in range(10)]
    assert faults(dead_reward.check, events)[0][1].what.endswith(words)


def test_a_sparse_run_that_collapses_is_reported_later():
    found = faults(no_signal.check, [batch(step % 3 == 0) for step in range(100)] + [batch(False)] * 60)
    assert 125 < found[0][0] < 150


@pytest.mark.parametrize(
    ("fields", "step"),
    [({"dataset_size": 1200}, 12), ({"dataset_size": 10**6, "shuffled": True}, 50), ({"dataset_size": 10**6}, None)],
)
def test_a_reward_with_no_score_waits_for_enough_prompts(fields, step):
    scores = {"mute": [math.nan] * 100, "live": range(100)}
    events = itertools.repeat(Rollouts(groups=range(100), extra_scores=scores, **fields), 80)
    assert [at for at, _ in faults(dead_reward.check, events)] == [step] * bool(step)


DEEP = Fault(policy_mismatch.RULE, "deep", "the root", "mend it", chain=Chain(explains=[Symptom.FLAT_REWARDS]))
SHALLOW = Fault(no_signal.RULE, "shallow", "a guess", "try", chain=Chain(symptom=Symptom.FLAT_REWARDS))


def judged(capsys, *found, rules=None):
    rlguard.install(rules=rules)
    run = Run(Channel())
    for fault in found:
        policy.judge(fault, policy.Scene("here", run))
    return capsys.readouterr().err


def test_a_symptom_is_recorded_with_the_deeper_cause_and_not_printed(capsys):
    assert "no-signal" not in judged(capsys, DEEP, SHALLOW, SHALLOW)
    held = rlguard.findings()[1]
    assert (held.count, held.details["explained_by"]) == (2, "policy-mismatch") and "deep: the root" in held.message


def test_a_symptom_that_is_set_to_raise_does(capsys):
    with pytest.raises(rlguard.GuardError, match=r"(?s)no-signal.*the root.*mend it"):
        judged(capsys, DEEP, SHALLOW, rules="no-signal=raise")


def test_a_cause_that_is_off_or_over_or_of_another_run_explains_nothing(capsys):
    later = Fault(no_signal.RULE, "later", "a guess", "try", chain=Chain(symptom=Symptom.FLAT_REWARDS, since=math.inf))
    assert "a guess" in judged(capsys, DEEP, later)
    assert "a guess" in judged(capsys, SHALLOW)
    assert "a guess" in judged(capsys, DEEP, SHALLOW, rules="policy-mismatch=off")
