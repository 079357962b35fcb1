"""A bug in any guard or rule costs one warning, and never the run."""

import random

import pytest
import torch
from torch.optim.optimizer import _global_optimizer_pre_hooks
from transformers import TrainerCallback

import rlguard
from integrations import containment, mishaps, proof
from integrations.trl import (
    agent,
    rig,
    test_agents,
    test_first_batch,
    test_images,
    test_lifecycle,
    vision,
    without_constructor,
)
from integrations.trl.rig import PROMPTS, VERSION, pair, training
from tests import interrupting

SCORED = {"given": {"reward_funcs": rig.alternating}, "max_steps": 1}
TEXTS = [{"text": "Go left"}] * 4
# The runs below do not use AsyncGRPO, SDPO, vLLM or paged generation. tests/test_containment.py breaks those on stubs.
OUT_OF_REACH = ("async_", "generate_batch", "sdpo", "answer_of_vllm")
# Where TRL counts each function's rewards itself, this one runs only on the way to a crash.
BEFORE_A_CRASH = "before_each_function"


def saved_in_a_callback():
    trainer = rig.build("SFT", TEXTS, max_steps=1)

    class Saves(TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            model.save_pretrained(args.output_dir)

    trainer.add_callback(Saves())
    return rig.finish(trainer)


def hand_written_loop(scaled=False):
    model, scaler = rig.load(), torch.amp.GradScaler("cpu", enabled=scaled)
    optimizer, ids = torch.optim.AdamW(model.parameters(), 0.01), torch.arange(100, 108).view(2, 4)
    with rlguard.Run(model=model, optimizer=optimizer, tokenizer=proof.tokenizer()) as run:
        for step in (1, 2):
            run.emit(rlguard.Rollouts(step=step, rewards=torch.tensor([0.0, 1.0]), groups=[0, 0], lengths=[4, 4]))
            run.emit(rlguard.Tokens(ids=ids))
            scaler.scale(model(ids, labels=ids).loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    return rig.weights_of(model)


def resumed():
    trainer = rig.build("SFT", TEXTS, save_strategy="steps", save_steps=1, max_steps=1)
    trainer.train()
    trainer.args.max_steps = 2
    trainer.train(resume_from_checkpoint=True)
    return rig.weights(trainer)


@proof.together_and_alone
def test_a_bug_in_each_hook(contained_errors_fail_the_test, alone):
    actions = [
        training("GRPO", PROMPTS, **SCORED),
        training("DPO", rig.stream([pair()] * 4), max_steps=1),
        training("SFT", rig.stream(TEXTS), max_steps=1),
        training("SFT", TEXTS, max_steps=1, packing=True, packing_strategy="wrapped", max_length=4),
        training("Reward", [rig.row_for("Reward")] * 2, max_steps=1),
        training("DPO", [pair()] * 2, max_steps=1, precompute_ref_log_probs=True),
        lambda: rig.finish(without_constructor.built_unseen()),
        resumed,
        training("SFT", TEXTS, max_steps=1, **test_lifecycle.EVALUATED),
        mishaps.during(training("SFT", TEXTS, max_steps=1, auto_find_batch_size=True), 1, mishaps.allocate),
        saved_in_a_callback,
        training("DPO", [pair()] * 2, max_steps=1, save_strategy="steps", save_steps=1),
        test_first_batch.rehearsed(training("SFT", TEXTS, max_steps=1)),
        *[test_agents.with_agent(agent.searching())] * (VERSION >= (1, 0)),
        *[test_agents.with_tools()] * (rig.TRANSFORMERS >= (5, 13)),
        *[test_images.training(form, [vision.row(form)] * 2) for form in ("SFT", "GRPO") if VERSION >= (0, 23)],
        *[training("OnlineDPO", PROMPTS, **SCORED)] * (VERSION >= (0, 23)),
    ]
    unreached = containment.break_each_hook(
        ["trl", "transformers"], actions, contained_errors_fail_the_test, alone=alone
    )
    expected = (*OUT_OF_REACH, *["online_dpo"] * (VERSION < (0, 23)))
    expected += ("trl.agents.",) * (rig.TRANSFORMERS < (5, 13)) + ("trl.images.",) * (VERSION < (0, 23))
    expected += (BEFORE_A_CRASH,) * (VERSION >= (1, 0))
    expected += ("trl.token_crashes.batch_is_loaded",) * (VERSION < (0, 29))  # there no constructor loads a batch
    assert [name for name in unreached if not any(part in name for part in expected)] == []


@proof.together_and_alone
def test_a_bug_in_each_check(contained_errors_fail_the_test, alone):
    rules = containment.break_each_check(
        training("GRPO", PROMPTS, **SCORED), contained_errors_fail_the_test, alone=alone
    )
    assert {"no-signal", "non-finite-step", "frozen-weights", "lost-update", "shared-reference"} <= rules


def test_a_bug_in_each_hook_of_torchs_layer(contained_errors_fail_the_test):
    actions = [lambda: hand_written_loop(scaled=True)]
    unreached = containment.break_each_hook(["torch"], actions, contained_errors_fail_the_test, alone=True)
    # A process keeps its group from one run to the next. tests/test_containment.py breaks this hook on a stub.
    assert unreached == {"torch.roll_call.process_group"}


def test_a_bug_in_each_function_behind_a_hand_written_loop(contained_errors_fail_the_test):
    modules = ("rlguard.adapters.torch.", "rlguard.adapters._own_events", "rlguard.adapters.transformers.")
    # torch calls the first two, which hold the block that contains the others. The last takes them off again.
    spared = [f"_own_optimizer.{name}" for name in ("_before_step", "_after_step", "_is_being_traced", "close")]
    broken = containment.break_each_function(
        hand_written_loop, contained_errors_fail_the_test, modules=modules, spared=spared
    )
    assert {"_own_events.completed", "_progress.before_update", "_progress.look"} <= broken
    assert not _global_optimizer_pre_hooks


@pytest.mark.parametrize("places", [10, *proof.long_tail(40)])
@pytest.mark.parametrize(
    "action",
    [training("DPO", [pair(), pair(rejected=" left")], max_steps=1), training("GRPO", PROMPTS, **SCORED)],
    ids=["DPO", "GRPO"],
)
def test_a_signal_handlers_exception_reaches_the_user(action, places):
    def install():
        rlguard.uninstall()
        rlguard.install()

    action()
    tried, swallowed = interrupting.at_each_place(
        action, install, TimeoutError, lambda lines: random.Random(0).sample(lines, places)
    )
    assert tried > places // 2 and swallowed == []
