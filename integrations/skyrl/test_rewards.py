import math

import numpy as np
import pytest
import torch

from integrations import proof
from integrations.proof import Crash, needs, prove, untouched
from integrations.skyrl import rig
from integrations.skyrl.rig import LEGACY, VERSION, training

STEP_WISE = {"generator__step_wise_trajectories": True}
BATCHED = {"generator__batched": True}
GENERATORS = [{}, BATCHED, *[STEP_WISE] * (not LEGACY)]
FILTER, REPLACE = ({"algorithm__dynamic_sampling__type": kind} for kind in ("filter", "replace"))


def first_is(reward):
    return lambda row, attempt: reward if (row, attempt) == (0, 0) else float(attempt % 2)


def by_door(batches):
    """The advantages of each prompt's responses, whatever the order of the batch."""
    (batch,) = batches
    doors = {}
    for ids, advantages, mask in zip(batch["sequences"], batch["advantages"], batch["loss_mask"], strict=True):
        door = int(proof.tokenizer().decode(ids).partition("Door ")[2][0])
        doors.setdefault(door, []).append((advantages[-1].item(), bool(mask.any())))
    return doors


@pytest.mark.parametrize("options", [*({"settings": each} for each in GENERATORS), rig.fully_async()])
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_spoiled_group_is_neutralised_and_the_other_is_as_it_was(options, bad):
    shown = prove(training(**options, rows=2, score=first_is(bad)), "non-finite-reward", "fix", "1 group (2 rows)")
    assert not shown.bare[0]["advantages"].isfinite().all()
    assert by_door(shown.result) == {0: [(0.0, False)] * 2, 1: by_door(training(**options, rows=2)())[1]}


@pytest.mark.parametrize("estimator", ["reinforce++", "gae"])
def test_a_spoiled_group_does_not_move_the_others_through_whitening(estimator):
    settings = {"algorithm__advantage_estimator": estimator} | (
        {"critic__model__path": "toy"} if estimator == "gae" else {}
    )
    shown = prove(training(settings, rows=2, score=first_is(math.nan)), "non-finite-reward", "fix")
    assert shown.bare[0]["advantages"].isnan().all()
    alone = by_door(training(settings | {"batch": 1}, rows=1)())[0]
    assert by_door(shown.result)[0] == [(0.0, False)] * 2
    assert [value for value, _ in by_door(shown.result)[1]] == pytest.approx([value for value, _ in alone], abs=1e-5)


@pytest.mark.parametrize("options", [{}, rig.fully_async()])
def test_five_steps_with_no_usable_reward_stop_the_run(options):
    error = proof.guarded(training(**options, rows=12, score=lambda *_: math.nan)).result.error
    assert "5 steps in a row" in str(error) and "step 5" in str(error)
    assert len(proof.guarded(training(**options, rows=8, score=lambda *_: math.nan)).result) == 4


def test_a_finding_gives_the_row_of_the_users_file():
    action = training(rows=5, long=[0], score=lambda row, attempt: math.nan if row == 3 else float(attempt % 2))
    assert prove(action, "non-finite-reward", "fix", "dataset row 3").finding.details["source_rows"] == [3]


def test_the_repaired_batch_gives_a_finite_gradient_in_skyrls_own_loss():
    losses = __import__(
        "skyrl_train.utils.ppo_utils" if LEGACY else "skyrl.backends.skyrl_train.utils.ppo_utils", fromlist=["_"]
    )
    settings = {"algorithm__policy_loss_type": "regular"}

    def gradient():
        trainer = rig.build(rig.config(**settings), rows=2, score=first_is(math.nan))
        (batch,) = rig.finish(trainer)
        old, weight = torch.full(batch["loss_mask"].shape, -1.0), torch.zeros((), requires_grad=True)
        algorithm = trainer.cfg.trainer.algorithm
        losses.ppo_policy_loss(old + weight, old, batch["advantages"], algorithm, loss_mask=batch["loss_mask"])[
            0
        ].backward()
        return weight.grad

    shown = prove(gradient, "non-finite-reward", "fix")
    assert shown.bare.isnan() and shown.result.isfinite()


@pytest.mark.parametrize("settings", GENERATORS)
def test_a_reward_of_none(settings):
    assert isinstance(prove(training(settings, score=first_is(None)), "malformed-reward", "raise", "None").bare, Crash)


def test_token_rewards_as_arrays():
    def to_arrays(output):
        output["rewards"] = [np.array(rewards) for rewards in output["rewards"]]

    assert isinstance(prove(training(edit=to_arrays), "malformed-reward", "raise", "ndarray").bare, Crash)


def test_an_environments_own_error_passes_through():
    run = proof.guarded(training(score=lambda row, attempt: [][0]))
    assert run.result.is_a(IndexError)
    assert run.findings == []


@pytest.mark.parametrize("settings", GENERATORS)
def test_a_response_with_no_tokens(settings):
    action = training(settings, reply=lambda number: ([], "abort") if number == 1 else rig.answer(number))
    assert prove(action, "empty-response", "raise").bare.is_a(IndexError)


def test_metrics_of_no_rollouts():
    shown = prove(lambda: rig.module("generators.utils").get_rollout_metrics([], []), "empty-batch", "raise")
    assert shown.bare.is_a(ValueError, "zero-size array")


@pytest.mark.parametrize("settings", [{}, *[STEP_WISE] * (not LEGACY)])
def test_eight_rewards_of_0_7(settings):
    action = training(
        {"n": 8, "algorithm__grpo_norm_by_std": True, **settings},
        rows=2,
        score=lambda row, attempt: 0.7 if row else float(attempt % 2),
    )
    bare = by_door(prove(action, "tied-group", "warn", "8 responses").bare)
    assert bare[1][0][0] == pytest.approx(0.056, abs=1e-3)
    assert by_door(prove(action, "tied-group", "fix", rules="tied-group=fix").result) == {
        0: bare[0],
        1: [(0.0, True)] * 8,
    }


@pytest.mark.parametrize("options", [{}, rig.fully_async()])
def test_constant_rewards(options):
    shown = prove(training(**options, rows=20, score=lambda *_: 1.0), "no-signal", "warn", "10 steps")
    assert not any(batch["advantages"].any() for batch in shown.bare)
    untouched(training(**options, rows=18, score=lambda *_: 1.0))


def test_every_response_cut_and_masked():
    action = training(
        {"generator__apply_overlong_filtering": True}, rows=20, reply=lambda number: ([100, 101], "length")
    )
    prove(action, "no-signal", "warn", "max_generate_length")


def tied_at_first(prompts):
    def action(settings):
        order = {}

        def score(row, attempt):
            return 0.0 if order.setdefault(row, len(order)) < prompts else float(attempt % 2)

        return training(settings, rows=8, score=score)()

    return action


def test_the_filter_keeps_sampling_after_batches_of_ties():
    shown = prove(lambda: tied_at_first(4)(FILTER), "resampling", "fix", "none of 2 groups")
    assert isinstance(shown.bare, Crash)
    assert [len(batch["sequences"]) for batch in shown.result] == [4, 4]
    assert all(batch["advantages"][:, -1].all() for batch in shown.result)
    untouched(lambda: tied_at_first(1)(FILTER))


def test_the_limit_on_resampling_still_holds():
    run = proof.guarded(lambda: tied_at_first(8)(FILTER | {"algorithm__dynamic_sampling__max_sample_batches": 3}))
    assert run.result.is_a(RuntimeError, "dynamic sampling limit")


def test_the_filter_discards_a_nan_group_unsaid():
    prove(training(FILTER, score=first_is(math.nan)), "non-finite-reward", "warn")


def test_replace_gives_each_copy_its_own_id():
    action = training({"batch": 4, **REPLACE}, score=lambda row, attempt: 0.0 if row == 1 else float(attempt % 2))
    if VERSION < (0, 2):
        untouched(action)
        return
    shown = prove(action, "resampling", "fix", "1 of 4 groups")
    assert shown.bare.is_a(AssertionError)
    assert shown.result[0]["advantages"][:, -1].equal(training({"batch": 4})()[0]["advantages"][:, -1])
    untouched(training({"batch": 4, **REPLACE}))


def one_useful_prompt(epochs):
    return training({"epochs": epochs, **FILTER}, rows=2, score=lambda row, attempt: float(attempt % 2 * row))


def test_the_filter_never_fills_a_batch():
    assert prove(one_useful_prompt(1), "zero-steps", "raise", "dynamic sampling").bare == []


@needs((0, 2) <= VERSION < (0, 4), "filter that keeps prompts across epochs and asserts distinct ids")
def test_the_filter_keeps_one_prompt_twice():
    shown = prove(one_useful_prompt(2), "resampling", "fix", "1 of 2 groups")
    assert shown.bare.is_a(AssertionError)
    assert len(shown.result) == 1


def test_resuming_a_finished_run():
    def action():
        trainer = rig.build(rig.config(resume_mode="latest", **FILTER), rows=2)
        trainer.load_checkpoints = lambda: (1, None)  # stands in for the workers' checkpoint
        return rig.finish(trainer)

    untouched(action)
