"""Environments with several turns, or that add to the prompt."""

import pytest
import skyrl_gym

from integrations import proof
from integrations.proof import Crash, needs, prove, untouched_in_every_mode
from integrations.skyrl import rig
from integrations.skyrl.rig import LEGACY, VERSION, training

STEP_WISE = {"generator__step_wise_trajectories": True}
SEVERAL_TURNS = {"generator__max_turns": 3, "generator__max_input_length": 128}
REPLACE = STEP_WISE | SEVERAL_TURNS | {"algorithm__dynamic_sampling__type": "replace"}
MERGES = [{}, *[{"generator__merge_stepwise_output": True}] * (VERSION >= (0, 2))]


class TwoTurns(rig.OneTurn):
    def length(self):
        return 2

    def step(self, action):
        self.turns += 1
        if self.turns < self.length():
            return {"observations": proof.chat("Go on"), "reward": 0.0, "done": False, "metadata": {}}
        return super().step(action)


class UnevenTurns(TwoTurns):
    def length(self):
        return 1 + self.row % 3


class LongRules(rig.OneTurn):
    def init(self, prompt):
        return [{"role": "system", "content": "rule " * 99}] * (self.row == 2) + prompt, {}


for _environment in (TwoTurns, UnevenTurns, LongRules):
    skyrl_gym.register(id=_environment.__name__, entry_point=_environment)


def settings_for(environment, *more):
    settings = {"environment__env_class": environment}
    return settings | {name: value for each in more for name, value in each.items()}


@needs(not LEGACY, "step-wise training")
@pytest.mark.parametrize("merge", MERGES)
@pytest.mark.parametrize("environment", ["TwoTurns", "UnevenTurns"])
def test_the_steps_of_one_prompt_are_no_copies(environment, merge):
    assert len(untouched_in_every_mode(training(settings_for(environment, REPLACE, merge)))) == 2


@needs(VERSION >= (0, 2), "assertion that a batch's prompts are distinct")
@pytest.mark.parametrize("merge", MERGES)
@pytest.mark.parametrize("environment", ["one_turn", "TwoTurns", "UnevenTurns"])
def test_a_replaced_group_finishes_its_step(environment, merge):
    def score(row, attempt):
        return float(attempt % 2) if row else 0.0

    action = training(settings_for(environment, REPLACE, merge, {"batch": 4}), score=score)
    if merge and VERSION < (0, 4):  # there the merge happens to bring the old ids back
        untouched_in_every_mode(action)
        return
    shown = prove(action, "resampling", "fix")
    assert isinstance(shown.bare, Crash)
    (batch,) = shown.result
    assert batch["advantages"][:, -1].all()


@pytest.mark.parametrize("mode", [{}, *[STEP_WISE] * (not LEGACY)])
@pytest.mark.parametrize(
    ("turns", "limit"), [({}, "trainer.max_prompt_length=64"), (SEVERAL_TURNS, "generator.max_input_length=128")]
)
def test_a_prompt_that_the_environment_makes_too_long(mode, turns, limit):
    action = training(settings_for("LongRules", mode, turns), rows=5, long=[0])
    fatal = not mode or VERSION >= (0, 2)  # before, a step-wise batch goes on without the prompt
    shown = prove(action, "malformed-row", "raise" if fatal else "warn", "row 2", "training set", limit)
    assert isinstance(shown.bare, Crash) == fatal


BATCHED = {"generator__batched": True}


def test_the_batched_generator_never_ends_an_episode_of_two_turns():
    action = training(settings_for("TwoTurns", SEVERAL_TURNS, BATCHED))
    shown = prove(action, "failed-rollout", "raise", "4 of 4 samples", "done=False", "set generator.batched=false")
    assert not any(batch["advantages"].any() for batch in shown.bare)


def test_it_only_warns_if_some_episodes_end_or_one_turn_is_asked_for():
    prove(
        training(settings_for("UnevenTurns", SEVERAL_TURNS, BATCHED, {"batch": 4})), "failed-rollout", "warn", "4 of 8"
    )
    prove(training(settings_for("TwoTurns", BATCHED)), "failed-rollout", "warn", "or return done=True")


def test_the_batched_generator_with_episodes_of_one_turn():
    assert len(untouched_in_every_mode(training(SEVERAL_TURNS | BATCHED))) == 2
