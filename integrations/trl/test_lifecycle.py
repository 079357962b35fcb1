"""Stalls, failed allocations and endings under TRL's trainers and a plain Trainer, in one process."""

import itertools
import os

import pytest
import torch
import transformers
from datasets import Dataset
from transformers import TrainerCallback

import rlguard
from integrations import mishaps, proof, team
from integrations.lifecycle import ending_of, pause, prove_a_shortage, prove_a_stall
from integrations.trl import rig
from integrations.trl.rig import PROMPTS, VERSION, pair, training
from tests.clocked import HOUR, MINUTE

TEXTS = [{"text": "Go left"}] * 16
EVALUATED = {"given": {"eval_dataset": Dataset.from_list(TEXTS[:8])}, "per_device_eval_batch_size": 2}
EVALUATED |= {"eval_strategy": "steps", "eval_steps": 1}


def judged(name, call, mishap, **settings):
    def action():
        count = mishaps.at_call(call, mishap)

        def judge(completions, **_):
            count()
            return rig.alternating(completions)

        return rig.finish(rig.build(name, PROMPTS, given={"reward_funcs": judge}, **{"max_steps": 5} | settings))

    return action


def called_back(event, call, mishap, **settings):
    def action():
        count = mishaps.at_call(call, mishap)
        callback = type("Own", (TrainerCallback,), {event: lambda *_, **__: count()})()
        return rig.finish(rig.build("SFT", TEXTS, given={"callbacks": [callback]}, **{"max_steps": 5} | settings))

    return action


@pytest.mark.parametrize("name", rig.GROUP_TRAINERS + ["OnlineDPO"] * (VERSION >= (0, 23)))
def test_a_reward_function_that_waits(clock, name):
    rollouts = [] if name == "OnlineDPO" else ["2 rollouts are outstanding, of dataset row "]
    prove_a_stall(judged(name, 4, pause(clock)), "step 4 of 5, while scoring", "in wait_for_the_server", *rollouts)


def test_generation_that_waits(clock):
    action = mishaps.during(judged("GRPO", 0, None), 8, pause(clock), training=False)
    prove_a_stall(action, "while generating", "2 rollouts are outstanding")


def test_a_stream_that_waits(clock):
    def action():
        count = mishaps.at_call(10, pause(clock))

        class Stream(torch.utils.data.IterableDataset):
            def __iter__(self):
                for _ in itertools.count():
                    count()
                    yield dict.fromkeys(
                        ("input_ids", "labels"), torch.tensor([100, 101, proof.tokenizer().eos_token_id])
                    )

        settings = {"max_steps": 6, "per_device_train_batch_size": 2, "use_cpu": True, "report_to": "none"}
        args = transformers.TrainingArguments(proof.SCRATCH.name, save_strategy="no", **settings)
        return rig.finish(transformers.Trainer(rig.load(), args, train_dataset=Stream()))

    prove_a_stall(action, "Trainer.train; step 4 of 6, while loading data")


@pytest.mark.parametrize(
    ("event", "settings", "moment"),
    [
        ("on_step_end", {}, "step 3 of 5, while updating"),
        ("on_save", {"save_strategy": "steps", "save_steps": 1}, "step 3 of 5, while saving"),
    ],
)
def test_a_callback_that_waits(clock, event, settings, moment):
    prove_a_stall(called_back(event, 3, pause(clock), **settings), moment)


def test_an_evaluation_that_waits(clock):
    action = mishaps.during(training("SFT", TEXTS, max_steps=3, **EVALUATED), 10, pause(clock), training=False)
    prove_a_stall(action, "step 3 of 3, while evaluating")


def test_what_is_slow_the_first_time_is_quiet(clock):
    slow = pause(clock, 40 * MINUTE)
    for action in (
        called_back("on_train_begin", 1, slow),
        mishaps.during(training("SFT", TEXTS), 1, slow),
        mishaps.during(training("SFT", TEXTS, max_steps=4, **EVALUATED | {"eval_steps": 3}), 1, slow, training=False),
        called_back("on_save", 1, slow, save_strategy="steps", save_steps=3),
        called_back("on_epoch_end", 1, slow, **rig.ONE_EPOCH),
        called_back("on_train_end", 1, slow),
    ):
        proof.untouched(action)


def test_an_evaluation_that_moves_is_quiet_however_long_it_takes(clock):
    class Slow(TrainerCallback):
        def on_prediction_step(self, args, state, *_, **__):
            pause(clock, 2 * MINUTE * (state.global_step == 3))()

    given = EVALUATED["given"] | {"callbacks": [Slow()]}
    proof.untouched(training("SFT", TEXTS, max_steps=3, **EVALUATED | {"given": given}))


def test_a_notebook_between_two_calls_is_quiet(clock):
    def action():
        trainer = rig.build("SFT", TEXTS, max_steps=3)
        trainer.train(), pause(clock, 2 * HOUR)()
        trainer.save_model(), pause(clock, 2 * HOUR)()
        return rig.finish(trainer)

    proof.untouched(action)


def test_a_loop_that_draws_its_own_batches(clock):
    class OwnLoop(rig.classes("SFT")[0]):
        def train(self):
            self.state.max_steps = 100
            self.callback_handler.on_train_begin(self.args, self.state, self.control)
            for self.state.global_step in range(1, 71):
                pause(clock, 4 * MINUTE if self.state.global_step == 70 else 0)()
                self.callback_handler.on_step_end(self.args, self.state, self.control)

    prove_a_stall(training("SFT", TEXTS, cls=OwnLoop), "step 70 of 100, while updating")


@pytest.mark.parametrize("name", ["SFT", "DPO"])
def test_a_batch_that_is_too_large(name):
    rows = [rig.row_for(name)] * 4 + [rig.row_for(name, "Which way?" + rig.LONG)] * 2
    sizes = []

    def allocate_by_size(_, arguments):
        sizes.append(arguments[0].numel())
        if sizes[-1] > 100:
            mishaps.allocate()

    def action():
        trainer = rig.build(name, rig.stream(rows)(), max_steps=3)
        trainer.model.get_input_embeddings().register_forward_pre_hook(allocate_by_size)
        trainer.train()

    proof.outcome(action)
    tokens = f"this batch has {sizes[-1]} tokens, and the largest that fitted had {sizes[0]};"
    prove_a_shortage(action, "step 3 of 3, while updating", tokens, "lower per_device_train_batch_size or max_length")


def test_a_gpus_exception_in_an_update_on_rollouts():
    def as_on_a_gpu():
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")

    action = mishaps.during(judged("GRPO", 0, None), 3, as_on_a_gpu)
    phrases = ["the GPU ran out", "step 3 of 5, while updating", "this batch has", "or max_completion_length"]
    prove_a_shortage(action, *phrases, kind=torch.OutOfMemoryError)


def test_an_allocation_in_an_evaluation():
    action = mishaps.during(training("SFT", TEXTS, **EVALUATED), 6, mishaps.allocate, training=False)
    prove_a_shortage(action, "step 2 of 2, while evaluating", "this batch has", "per_device_eval_batch_size")


def test_auto_find_batch_size_still_catches_it():
    action = mishaps.during(training("SFT", TEXTS, auto_find_batch_size=True), 1, mishaps.allocate)
    proof.untouched(action, allow=["out-of-memory"], quiet=True)
    assert ending_of(action)["kind"] == "finished" and proof.guarded(action).rules == ["out-of-memory"]


def test_a_crash_gives_the_step_the_line_and_the_last_checkpoint():
    ending = ending_of(judged("GRPO", 4, mishaps.crash, save_strategy="steps", save_steps=2))
    assert ending["text"].startswith("the job crashed in step 4 of 5, while scoring: KeyError at mishaps.py:")
    assert os.path.basename(ending["checkpoint"]) == "checkpoint-2" and os.path.isdir(ending["checkpoint"])


def test_a_save_that_fails_is_no_checkpoint():
    class FullDisk(rig.classes("SFT")[0]):
        def _save_optimizer_and_scheduler(self, folder):
            return mishaps.crash() if self.state.global_step == 2 else super()._save_optimizer_and_scheduler(folder)

    ending = ending_of(training("SFT", TEXTS, cls=FullDisk, save_strategy="steps", save_steps=1))
    assert (ending["step"], ending["phase"], ending["checkpoint"][-12:]) == (2, "saving", "checkpoint-1")


def test_a_stop_by_a_rule_and_one_by_a_callback():
    assert ending_of(training("DPO", [pair()] * 16, max_steps=8, model=rig.spoiled(*range(9))))["text"] == (
        "the job was stopped by the rule non-finite-step in step 5 of 8, while updating"
    )

    class Early(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_training_stop = True

    assert (
        ending_of(training("SFT", TEXTS, given={"callbacks": [Early()]}))["text"]
        == "the job finished after step 1 of 2"
    )


def test_the_ending_is_recorded_with_both_rules_off(tmp_path):
    proof.guarded(judged("GRPO", 2, mishaps.crash), rules="stalled=off,out-of-memory=off", log_dir=tmp_path)
    assert team.report_of(tmp_path)["ending"]["step"] == 2


@pytest.mark.parametrize("updates", [1, 3])
def test_a_hand_written_loop_keeps_its_own_numbers(updates):
    def loop(fails_at):
        model = torch.nn.Linear(2, 2)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with rlguard.Run(model=model, optimizer=optimizer) as run:
            for step in range(101, 106):
                with run.phase("generation"):
                    step == fails_at and mishaps.crash()
                run.emit(rlguard.Rollouts(step=step, rewards=[0.0, 1.0], groups=[0, 0]))
                for _ in range(updates):
                    model(torch.ones(2)).sum().backward(), optimizer.step()

    assert "crashed in step 104, in the phase 'generation'" in ending_of(lambda: loop(104))["text"]
    assert ending_of(lambda: loop(None))["text"] == "the job finished after step 105"
