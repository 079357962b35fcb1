"""A bug in any guard or rule costs one warning, and never the run."""

import random

import pytest

import rlguard
from integrations import containment
from integrations.trl import rig
from integrations.trl.rig import PROMPTS, VERSION, pair, training
from tests import interrupting

SCORED = {"given": {"reward_funcs": rig.alternating}, "max_steps": 1}
TEXTS = [{"text": "Go left"}] * 4
# The runs below do not use AsyncGRPO, SDPO or paged generation. tests/test_containment.py breaks those hooks on stubs.
OUT_OF_REACH = ("async_", "paged_generation", "sdpo")
# Where TRL counts each function's rewards itself, this one runs only on the way to a crash.
BEFORE_A_CRASH = "before_each_function"


def resumed():
    trainer = rig.build("SFT", TEXTS, save_strategy="steps", save_steps=1, max_steps=1)
    trainer.train()
    trainer.args.max_steps = 2
    trainer.train(resume_from_checkpoint=True)
    return rig.weights(trainer)


def test_each_hook_in_turn(contained_errors_fail_the_test):
    actions = [
        training("GRPO", PROMPTS, **SCORED),
        training("DPO", rig.stream([pair()] * 4), max_steps=1),
        training("SFT", rig.stream(TEXTS), max_steps=1),
        training("SFT", TEXTS, max_steps=1, packing=True, packing_strategy="wrapped", max_length=4),
        training("Reward", [rig.row_for("Reward")] * 2, max_steps=1),
        resumed,
        training("DPO", [pair()] * 2, max_steps=1, save_strategy="steps", save_steps=1),
        *[training("OnlineDPO", PROMPTS, **SCORED)] * (VERSION >= (0, 23)),
    ]
    unreached = containment.break_each_hook("trl", actions, contained_errors_fail_the_test)
    expected = (*OUT_OF_REACH, *["online_dpo"] * (VERSION < (0, 23)))
    expected += (BEFORE_A_CRASH,) * (VERSION >= (1, 0))
    assert [name for name in unreached if not any(part in name for part in expected)] == []


def test_each_check_in_turn(contained_errors_fail_the_test):
    rules = containment.break_each_check(training("GRPO", PROMPTS, **SCORED), contained_errors_fail_the_test)
    assert {"no-signal", "non-finite-step", "frozen-weights", "lost-update", "shared-reference"} <= rules


@pytest.mark.parametrize(
    "action",
    [training("DPO", [pair(), pair(rejected=" left")], max_steps=1), training("GRPO", PROMPTS, **SCORED)],
    ids=["DPO", "GRPO"],
)
def test_a_signal_handlers_exception_reaches_the_user(action):
    def install():
        rlguard.uninstall()
        rlguard.install()

    action()
    tried, swallowed = interrupting.at_each_place(
        action, install, TimeoutError, lambda lines: random.Random(0).sample(lines, 40)
    )
    assert tried > 20 and swallowed == []
