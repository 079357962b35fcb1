"""Reward managers that turn an error into a 0, and rewards in validation."""

import asyncio
import math
import re
from concurrent.futures import ProcessPoolExecutor

import pytest
from verl.trainer.ppo.metric_utils import process_validation_metrics
from verl.workers.reward_manager import PrimeRewardManager

from integrations import proof
from integrations.proof import needs, prove, untouched
from integrations.verl import rig
from integrations.verl.rig import VERSION

HAS_RATE_LIMITS = VERSION >= (0, 7)
rate_limited = needs(HAS_RATE_LIMITS, "rate-limited reward manager")


def validation(rewards):
    names = [f"prompt {row}" for row in range(len(rewards))]
    return lambda: process_validation_metrics(["doors"] * len(rewards), names, {"reward": rewards})


def test_a_nan_in_validation():
    shown = prove(validation([0.5, math.nan, 1.0]), "non-finite-reward", "warn", "1 of 3 rewards", "compute_score")
    assert math.isnan(shown.bare["doors"]["reward"]["mean@1"])
    assert proof.guarded(validation([math.nan]), "strict").findings[0].action == "warn"
    untouched(validation([0.5, 0.0, 1]))


def test_validations_of_nan_do_not_count_as_steps():
    prove(lambda: [validation([math.nan])() for _ in range(6)], "non-finite-reward", "warn")


def with_limits(*answers):
    """An exception is raised, and "hang" outlasts the timeout. A step has 4 samples."""

    async def compute_score(ground_truth, **_):
        answer = answers[ground_truth]
        if isinstance(answer, Exception):
            raise answer
        return await asyncio.sleep(5) if answer == "hang" else answer

    async def score_all():
        from verl.experimental.reward_loop.reward_manager.limited import RateLimitedRewardManager

        config = rig.config("data.train_batch_size=2", "actor_rollout_ref.rollout.n=2", "+reward.timeout=0.2")
        RateLimitedRewardManager._class_initialized = False
        manager, batch = (
            RateLimitedRewardManager(config, proof.tokenizer(), compute_score),
            rig.rollouts([0.0] * len(answers)),
        )
        return [(await manager.run_single(batch[row : row + 1]))["reward_score"] for row in range(len(answers))]

    return lambda: asyncio.run(score_all())


@rate_limited
@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (KeyError("secret"), r"KeyError at test_failed_rewards.py:\d+ in compute_score"),
        ("hang", "no answer within reward.timeout=0.2 s"),
        ({"reward": 1.0}, "a dict without 'score'"),
    ],
)
def test_an_error_that_becomes_a_zero(answer, cause):
    shown = prove(with_limits(1.0, answer, 1.0, answer), "failed-rollout", "warn", "a reward of 0")
    assert shown.bare == [1.0, 0.0, 1.0, 0.0] and shown.finding.count == 2
    assert re.search(cause, shown.finding.message) and "secret" not in shown.finding.message


@rate_limited
def test_a_steps_worth_of_them_in_a_row():
    prove(with_limits(*[KeyError()] * 4), "failed-rollout", "raise", "a whole step's worth")
    prove(with_limits(*[KeyError()] * 3, 1.0, *[KeyError()] * 3), "failed-rollout", "warn")


@rate_limited
def test_a_judge_that_has_worked_and_is_down():
    assert prove(with_limits(1.0, *(KeyError() for _ in range(24)), 1.0), "failed-rollout", "warn").result[-1] == 1.0
    prove(with_limits(1.0, *(KeyError() for _ in range(200))), "failed-rollout", "raise", "50 steps' worth")


@rate_limited
def test_a_zero_that_the_function_means():
    untouched(with_limits(0.0, {"score": 0.0, "timeout": True, "error": "wrong answer"}))


def judge(_source, _text, ground_truth, _extra):
    return 1 / ground_truth


def with_prime(*divisors):
    def action():
        batch = rig.rollouts([0.0] * len(divisors))
        batch.non_tensor_batch["reward_model"] = rig.cells([{"ground_truth": each} for each in divisors])
        return PrimeRewardManager(proof.tokenizer(), 0, judge).verify(batch)

    return action


@pytest.mark.processes
def test_the_prime_manager(monkeypatch):
    # For speed only: it would fork 64 processes for two samples.
    monkeypatch.setattr("verl.workers.reward_manager.prime.ProcessPoolExecutor", lambda **_: ProcessPoolExecutor(2))
    assert untouched(with_prime(1, 2)) == [1.0, 0.5]
    assert prove(with_prime(1, 0), "failed-rollout", "warn", "1 of 2 samples").bare == [1.0, 0.0]
    assert prove(with_prime(0, 0), "failed-rollout", "raise", "2 of 2 samples").bare == [0.0, 0.0]
    assert proof.guarded(lambda: [with_prime(1, 2)(), with_prime(0, 0)()]).result[1] == [0.0, 0.0]
