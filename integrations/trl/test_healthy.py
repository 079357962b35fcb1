import pytest
from transformers import TrainerCallback

from integrations import proof
from integrations.proof import needs, untouched
from integrations.trl import rig
from integrations.trl.rig import PROMPTS, VERSION, training
from rlguard.runtime import registry


def test_every_guard_attaches():
    proof.assert_every_guard_attaches("trl")


@pytest.mark.parametrize("name", ["SFT", "DPO", "Reward", "KTO", "CPO", "ORPO"])
def test_offline_trainers(name):
    rows = [rig.row_for(name, "Which way" + "?" * number) for number in range(4)]
    assert untouched(training(name, rows, max_length=64)).moved


@pytest.mark.parametrize("name", [*rig.GROUP_TRAINERS, *["OnlineDPO"] * (VERSION >= (0, 23))])
def test_online_trainers(name):
    assert untouched(training(name, PROMPTS, given={"reward_funcs": rig.alternating})).moved


@pytest.mark.parametrize("name", ["SFT", "DPO"])
def test_streams(name):
    rows = [rig.row_for(name, "Which way" + "?" * number) for number in range(6)]
    assert untouched(training(name, rig.stream(rows), max_length=64)).moved


@needs(VERSION >= (1, 0), "async reward functions")
def test_an_async_reward_function():
    async def score(completions, **_):
        return rig.alternating(completions)

    assert untouched(training("GRPO", PROMPTS, given={"reward_funcs": score})).moved


def test_a_run_in_which_every_guard_is_broken_gives_the_same_weights(monkeypatch, contained_errors_fail_the_test):
    def broken(call):
        raise RuntimeError
        yield

    action = training("GRPO", PROMPTS, given={"reward_funcs": rig.alternating})
    bare = action()
    for binding in registry.bindings_of("trl"):
        monkeypatch.setattr(binding, "check", broken)
    assert proof.bits(proof.guarded(action).result) == proof.bits(bare)
    assert len(contained_errors_fail_the_test) >= 5
    contained_errors_fail_the_test.clear()


def test_a_callback_that_stops_the_run_before_it_starts():
    class Stop(TrainerCallback):
        def on_train_begin(self, args, state, control, **_):
            control.should_training_stop = True

    untouched(training("DPO", [rig.pair()] * 2, given={"callbacks": [Stop()]}))
