"""Gradients, losses and weights that are not finite."""

import math
import types
from unittest import mock

import optuna
import pytest
import torch
from datasets import Dataset
from transformers import Trainer, TrainerCallback, TrainingArguments

from integrations import proof
from integrations.proof import prove, untouched, untouched_in_every_mode
from integrations.trl import rig
from integrations.trl.rig import PROMPTS, VERSION, spoiled, training

RULE = "non-finite-step"
TEXTS = [{"text": f"Door {number} is on the left"} for number in range(8)]
SCORED = {"given": {"reward_funcs": rig.alternating}}
ONLINE = [*rig.GROUP_TRAINERS, *["OnlineDPO"] * (VERSION >= (0, 23))]


def of_kind(name, **settings):
    if name in ONLINE:
        return training(name, PROMPTS, **SCORED, **settings)
    return training(name, [rig.row_for(name, "Which way" + "?" * number) for number in range(4)], **settings)


@pytest.mark.parametrize("name", ["SFT", "DPO", "Reward", "KTO", "CPO", "ORPO", *ONLINE])
def test_one_bad_step_is_skipped_in_every_trainer(name):
    model = spoiled(2, head="SequenceClassification" if name == "Reward" else "CausalLM")
    shown = prove(of_kind(name, model=model, max_steps=2), RULE, "fix", "step 2", "skipped the step")
    assert not shown.bare.finite and shown.result.steps == 2 and shown.messages == [RULE]
    assert shown.result.weights.equal(of_kind(name, max_steps=1)().weights)


@pytest.mark.parametrize(
    "settings",
    [
        {"optim": "adamw_torch"},
        {"optim": "adafactor"},
        {"max_grad_norm": 0.0},
        {"gradient_accumulation_steps": 2},
        {"model": spoiled(2, by=math.inf)},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_the_run_goes_on_after_it(settings):
    action = training("SFT", TEXTS, **{"model": spoiled(2), "max_steps": 4} | settings)
    shown = prove(action, RULE, "fix")
    assert not shown.bare.finite and shown.bare.losses[-1] == 0
    assert shown.result.finite and shown.result.moved and shown.result.losses[-1] > 0


def test_the_summary_counts_the_skips():
    verified = "verified: weights finite; {} of 12 steps skipped; weights moved (SFTTrainer)\n"
    assert verified.format(0) in proof.summary(training("SFT", TEXTS, max_steps=12)) + "\n"
    four_twice = training("SFT", TEXTS, model=spoiled(1, 2, 3, 4, 6, 7, 8, 9), max_steps=12)
    summary = proof.summary(four_twice)
    assert verified.format(8) in summary and "non-finite-step (fix): seen 8 times" in summary
    assert "verified" not in proof.summary(four_twice, "warn")


def test_bad_steps_late_in_a_run():
    action = training("SFT", TEXTS, model=spoiled(14, 19, 20, 21, 22, 26), max_steps=28, logging_steps=100)
    shown = prove(action, RULE, "fix", "step 14")
    assert shown.result.finite and shown.finding.count == 6 and "6 of 28 steps skipped" in proof.summary(action)


def test_five_in_a_row_stop_the_run():
    action = training("SFT", TEXTS, model=spoiled(*range(2, 9)), max_steps=8)
    run = proof.guarded(action)
    assert [(each.action, each.count) for each in run.findings] == [("fix", 4), ("raise", 1)]
    assert "5 steps in a row" in str(run.result.error) and "step 6" in str(run.result.error)


@pytest.mark.parametrize(("answers", "action"), [([False, *[True] * 9], "fix"), ([False] * 10, "raise")])
def test_a_step_is_skipped_only_if_every_rank_answers(answers, action):
    from rlguard.adapters.torch._channel import TorchChannel

    given = iter(answers)
    with mock.patch.object(TorchChannel, "add_up", lambda self, about, numbers, patience: (numbers, next(given))):
        run = proof.guarded(training("SFT", TEXTS, model=spoiled(3), max_steps=3))
    assert [(each.rule, each.action) for each in run.findings] == [(RULE, action)]


def test_strict_mode_stops_at_the_first():
    assert proof.guarded(training("SFT", TEXTS, model=spoiled(1)), "strict").result.error.rule == RULE


@pytest.mark.parametrize("steps", [1, 3])
def test_float16_weights_under_adam(steps):
    action = training("SFT", TEXTS, model=lambda: rig.load().half(), optim="adamw_torch", max_steps=steps)
    shown = prove(action, RULE, "raise", "after 1 optimizer step", "float16 under Adam")
    assert not shown.bare.finite and shown.messages == [RULE]


class Ruins(TrainerCallback):
    def on_step_end(self, args, state, control, model, **_):
        if state.global_step == 3:
            model.model.norm.weight.data[5] = math.inf


def test_a_ruined_model_is_not_saved_and_the_last_good_checkpoint_stays(tmp_path):
    def kept(run):
        folder = tmp_path / run.__name__
        saving = {"save_strategy": "steps", "save_steps": 1, "save_total_limit": 1, "output_dir": str(folder)}
        result = run(training("SFT", TEXTS, given={"callbacks": [Ruins()]}, max_steps=4, **saving))
        return result, [path.name for path in folder.glob("checkpoint-*")]

    assert kept(proof.outcome)[1] == ["checkpoint-4"]
    run, checkpoints = kept(proof.guarded)
    assert checkpoints == ["checkpoint-2"] and "a save is due" in str(run.result.error)


def test_a_model_that_was_loaded_ruined():
    def model():
        model = rig.load()
        model.model.norm.weight.data[0] = math.nan
        return model

    prove(training("SFT", TEXTS, model=model), RULE, "raise", "already so when the run began")


def test_a_parameter_that_is_meant_to_be_infinite():
    def model():
        model = rig.load()
        model.forbidden = torch.nn.Parameter(torch.tensor([0.0, -math.inf]))
        return model

    assert untouched(training("SFT", TEXTS, model=model)).moved


def own_loss(change):
    class Own(rig.classes("SFT")[0]):
        calls = 0

        def compute_loss(self, *args, **kwargs):
            self.calls += 1
            loss = super().compute_loss(*args, **kwargs)
            return change(loss) if self.calls == 3 else loss

    return training("SFT", TEXTS, cls=Own, gradient_accumulation_steps=2)


def test_a_nan_loss_with_a_finite_gradient_only_warns():
    shown = prove(own_loss(lambda loss: loss + math.nan), RULE, "warn", "step 2", "the step is sound")
    assert shown.result.finite and len(shown.findings) == 1


def test_a_nan_from_the_users_loss_is_skipped_too():
    assert prove(own_loss(lambda loss: loss * math.nan), RULE, "fix", "forward pass").result.finite


@proof.needs("RLOO" in ONLINE, "RLOO of this kind")
def test_a_nan_reward_under_the_users_loss_gets_one_message():
    class Own(rig.classes("RLOO")[0]):
        def compute_loss(self, *args, **kwargs):
            return super().compute_loss(*args, **kwargs) * 2

    run = proof.guarded(rig.scored("RLOO", [math.inf, 0.0, 1.0, 2.0], cls=Own))
    assert run.result.finite and run.rules == ["non-finite-reward", RULE] and run.messages == ["non-finite-reward"]
    assert run.printed[-1] == f"rlguard: {RULE} skipped the step, for the cause that non-finite-reward gave"


@pytest.mark.parametrize("mends", [True, False])
def test_a_callback_that_sees_the_gradient_last(mends):
    class Looks(TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, model, **_):
            for parameter in model.parameters() if mends else ():
                parameter.grad.nan_to_num_(0.0)

    action = training("SFT", TEXTS, model=spoiled(2), given={"callbacks": [Looks()]})
    assert (untouched_in_every_mode(action) if mends else prove(action, RULE, "fix").result).finite


def test_an_optimizer_of_the_users_has_the_last_word():
    class Careful(torch.optim.SGD):
        def step(self, closure=None):
            for parameter in self.param_groups[0]["params"]:
                parameter.grad.nan_to_num_(0.0)
            super().step(closure)

    class Own(rig.classes("SFT")[0]):
        def create_optimizer(self, *_):
            self.optimizer = Careful(self.model.parameters(), 0.1)
            return self.optimizer

    assert prove(training("SFT", TEXTS, model=spoiled(2), cls=Own), RULE, "warn", "your own optimizer").result.finite


def scaled(steps, model):
    """accelerate makes no scaler for a CPU, so it is given torch's own."""

    def action():
        trainer = rig.build("SFT", TEXTS, model=model, max_steps=steps, optim="adamw_torch")
        vars(trainer.accelerator).update(scaler=torch.amp.GradScaler("cpu"), native_amp=True)
        with mock.patch.object(type(trainer.accelerator), "mixed_precision", "fp16"):
            return rig.finish(trainer)

    return action


def test_a_loss_scalers_skips_are_quiet_and_counted():
    action = scaled(9, spoiled(*range(1, 8), by=math.inf))
    run = untouched(action)
    assert run.finite and run.moved
    assert "7 of 9 steps skipped, 7 by the loss scaler" in proof.summary(action)


def test_a_loss_scaler_that_never_finds_a_scale():
    assert not prove(scaled(50, spoiled(*range(99))), RULE, "raise", "50 steps in a row").bare.moved


def test_a_loss_scaler_that_skips_the_whole_run():
    assert not prove(scaled(9, spoiled(*range(99))), RULE, "warn", "every one of the model's 9 steps").bare.moved


def mend(parameters):
    for parameter in parameters:
        parameter.grad.nan_to_num_(0.0)


class Wrapping(torch.optim.Optimizer):
    def __init__(self, optimizer):
        self.optimizer, self.defaults = optimizer, optimizer.defaults
        self.param_groups, self.state = optimizer.param_groups, optimizer.state

    def state_dict(self):
        return self.optimizer.state_dict()

    def load_state_dict(self, state):
        self.optimizer.load_state_dict(state)
        self.param_groups = self.optimizer.param_groups

    def step(self, closure=None):
        mend(self.param_groups[0]["params"])
        self.optimizer.step()


def with_a_hook(optimizer):
    optimizer.register_step_pre_hook(lambda own, *_: mend(own.param_groups[0]["params"]))
    return optimizer


def with_a_patch(optimizer):
    real = optimizer.step

    def step(self, *_):
        mend(self.param_groups[0]["params"])
        real()

    optimizer.step = types.MethodType(step, optimizer)
    return optimizer


@pytest.mark.parametrize("customise", [Wrapping, with_a_hook, with_a_patch])
def test_the_users_code_around_the_optimizer_mends_every_step(customise):
    def action():
        model = spoiled(*range(9))()
        given = {"optimizers": (customise(torch.optim.AdamW(model.parameters())), None)}
        return training("SFT", TEXTS, model=lambda: model, given=given, max_steps=7)()

    assert prove(action, RULE, "warn", "your own optimizer").result.finite


def test_the_users_code_mends_the_gradient_just_after_clipping():
    def action():
        trainer = rig.build("SFT", TEXTS, model=spoiled(*range(2, 9)), max_steps=7)
        clip = trainer.accelerator.clip_grad_norm_
        trainer.accelerator.clip_grad_norm_ = lambda *args: (clip(*args), mend(trainer.model.parameters()))[0]
        return rig.finish(trainer)

    assert untouched_in_every_mode(action).finite


def test_a_finite_gradient_whose_norm_overflows():
    shown = prove(training("SFT", TEXTS, model=spoiled(2, by=1e30), max_steps=3), RULE, "warn", "their norm overflows")
    assert shown.result.finite and "not finite" not in shown.finding.message


@pytest.mark.parametrize("inner_class", ["plain", "TRL's"])
def test_another_trainer_inside_a_callback(inner_class):
    class Probes(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 4 and inner_class == "plain":
                settings = TrainingArguments(args.output_dir, use_cpu=True, max_steps=1, report_to="none")
                Trainer(rig.load(), settings, train_dataset=[{"input_ids": [5, 6], "labels": [5, 6]}] * 8).train()
            elif state.global_step == 4:
                training("SFT", TEXTS)()

    def action():
        trainer = rig.build("SFT", TEXTS, model=spoiled(2), given={"callbacks": [Probes()]}, max_steps=6)
        trainer.train()
        logs.append(trainer.state.log_history[-1])

    logs = []
    summary = proof.summary(action)
    assert "1 of 6 steps skipped; weights moved (SFTTrainer)" in summary and logs[0][f"rlguard/{RULE}"] == 1
    assert ("0 of 2 steps skipped; weights moved (SFTTrainer 2)" in summary) == (inner_class == "TRL's")


RATES = [1e-2, 1e20, 1e-1]


def with_the_trainers_search():
    pairs = [rig.row_for("Reward", "Which way" + "?" * number) for number in range(4)]
    trainer = rig.build("Reward", pairs, given={"eval_dataset": Dataset.from_list(pairs)}, **DIVERGES)
    trainer.model_init = lambda: rig.load("SequenceClassification")
    return trainer.hyperparameter_search(
        lambda trial: {"learning_rate": RATES[trial.number]}, lambda metrics: metrics["eval_loss"], 3, backend="optuna"
    ).objective


def with_a_study_of_ones_own():
    study = optuna.create_study()
    study.optimize(lambda trial: training("SFT", TEXTS, learning_rate=RATES[trial.number], **DIVERGES)().steps, 3)
    return [trial.value for trial in study.trials]


DIVERGES = {"optim": "sgd", "max_grad_norm": 1e30, "max_steps": 8}


@pytest.mark.parametrize("search", [with_the_trainers_search, with_a_study_of_ones_own])
def test_a_search_goes_on_after_a_trial_that_diverges(search):
    run = proof.guarded(search)
    assert run.result == search() and any("would end the whole hyperparameter search" in each for each in run.printed)
    assert proof.guarded(search, "strict").result.error.rule == RULE
