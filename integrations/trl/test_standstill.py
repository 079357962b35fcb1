"""Weights that do not move, or hardly."""

import pytest
import torch
from transformers import TrainerCallback

from integrations import proof
from integrations.proof import needs, prove, untouched
from integrations.trl import rig
from integrations.trl.rig import PROMPTS, training

TEXTS = [{"text": f"Door {number} is on the left"} for number in range(8)]
WITH_PEFT = needs(rig.HAS_PEFT, "peft in its test environment")


def sft(**settings):
    return training("SFT", TEXTS, **{"logging_steps": 100} | settings)


def bfloat16():
    """The padding token's row is 0, which any update would move."""
    model = rig.load().bfloat16()
    model.model.embed_tokens.requires_grad_(False)
    return model


@WITH_PEFT
def test_an_adapter_that_was_loaded_frozen(tmp_path):
    import peft

    peft.get_peft_model(rig.load(), rig.lora()).save_pretrained(tmp_path)

    def loaded(**options):
        return sft(
            model=lambda: peft.PeftModel.from_pretrained(rig.load(), tmp_path, **options), gradient_checkpointing=True
        )

    assert not prove(loaded(), "frozen-weights", "raise", "nothing to train", "is_trainable=True").bare.moved
    assert untouched(loaded(is_trainable=True)).moved


def frozen():
    return rig.load().requires_grad_(False)


def test_a_model_with_nothing_to_train():
    assert "adapter" not in prove(sft(model=frozen), "frozen-weights", "raise", "requires_grad").finding.message


def test_a_frozen_model_that_is_only_evaluated():
    from datasets import Dataset

    untouched(
        lambda: rig.build("SFT", TEXTS, model=frozen, given={"eval_dataset": Dataset.from_list(TEXTS)}).evaluate()[
            "eval_loss"
        ]
    )


@pytest.mark.parametrize(("steps", "said"), [(2, "2 steps"), (14, "10 steps")])
def test_a_learning_rate_of_0(steps, said):
    shown = prove(sft(learning_rate=0.0, max_steps=steps), "frozen-weights", "warn", said, "learning rate is 0")
    assert not shown.bare.moved and shown.messages == ["frozen-weights"]


def scheduled(factor, steps):
    def action():
        trainer = rig.build("SFT", TEXTS, max_steps=steps, logging_steps=100)
        trainer.optimizer = torch.optim.AdamW(trainer.model.parameters(), 0.01)
        trainer.lr_scheduler = torch.optim.lr_scheduler.LambdaLR(trainer.optimizer, factor)
        return rig.finish(trainer)

    return action


def test_a_schedule_that_stays_at_0():
    prove(scheduled(lambda _: 0.0, 12), "frozen-weights", "warn", "schedule has kept")
    assert untouched(scheduled(lambda step: float(step >= 20), 22)).moved


def test_an_optimizer_of_another_model():
    def action():
        return rig.finish(
            rig.build("SFT", TEXTS, given={"optimizers": (torch.optim.AdamW(rig.load().parameters()), None)})
        )

    assert not prove(action, "frozen-weights", "warn").bare.moved


@pytest.mark.parametrize("steps", [1, 14])
def test_a_run_that_ends_in_its_warm_up(steps):
    warming = {"lr_scheduler_type": "linear", "warmup_steps": 10**9}
    assert not untouched(sft(model=bfloat16, max_steps=steps, learning_rate=1e-4, **warming)).moved


def test_a_run_that_its_owner_stops_before_the_first_step():
    class Stops(TrainerCallback):
        def on_substep_end(self, args, state, control, **_):
            control.should_training_stop = True

    assert not untouched(sft(given={"callbacks": [Stops()]}, gradient_accumulation_steps=2)).moved


def test_a_run_that_trains_a_single_value():
    def model():
        model = frozen()
        weight = model.model.embed_tokens.weight.requires_grad_()
        only = torch.zeros_like(weight)
        only[1234, 7] = 1
        weight.register_hook(lambda gradient: gradient * only)
        return model

    assert untouched(sft(model=model, max_steps=12)).moved


def test_tied_rewards_get_one_message():
    action = training("GRPO", PROMPTS, given={"reward_funcs": rig.constant}, max_steps=11, logging_steps=100)
    run = proof.guarded(action)
    assert run.rules == ["no-signal", "frozen-weights"] and run.messages == ["no-signal"]
    stopped = proof.guarded(action, rules={"frozen-weights": "raise"}).result.error
    assert stopped.rule == "frozen-weights" and "got the same reward" in str(stopped)
    assert proof.guarded(action, rules={"no-signal": "off"}).messages == ["frozen-weights"]


@pytest.mark.parametrize(("rate", "optim"), [(1e-6, "adamw_torch"), *proof.long_tail((5e-6, "adamw_torch_fused"))])
def test_bfloat16_rounds_a_small_update_away(rate, optim):
    settings = {"learning_rate": rate, "max_steps": 5, "optim": optim}
    shown = prove(sft(model=bfloat16, **settings), "lost-update", "warn", "bfloat16", f"{rate:g}")
    start = rig.weights_of(bfloat16()).float()
    got, due = shown.bare.weights - start, sft(model=lambda: bfloat16().float(), **settings)().weights - start
    assert shown.finding.details["kept"] == pytest.approx(float(got.dot(due) / due.dot(due)), rel=0.25)


def test_it_is_measured_after_the_warm_up():
    warming = {"lr_scheduler_type": "constant_with_warmup", "warmup_steps": 12, "max_steps": 16, "model": bfloat16}
    prove(sft(learning_rate=1e-6, **warming), "lost-update", "warn")
    untouched(sft(learning_rate=1e-4, **warming))


def test_an_update_that_is_lost_whole_gets_one_message():
    run = proof.guarded(sft(model=bfloat16, learning_rate=1e-14, max_steps=12))
    assert not run.result.moved and run.rules == ["lost-update", "frozen-weights"] and run.messages == ["lost-update"]


@pytest.mark.parametrize(
    "settings",
    [
        {"learning_rate": 1e-6},
        {"model": bfloat16, "learning_rate": 2e-5},
        {"model": bfloat16, "learning_rate": 1e-4, "lr_scheduler_type": "linear"},
    ],
    ids=["float32", "2e-5", "decay"],
)
def test_updates_that_are_kept(settings):
    assert untouched(sft(max_steps=12, **settings)).moved


@WITH_PEFT
def test_a_float32_adapter_on_bfloat16_weights():
    import peft

    assert untouched(
        sft(model=lambda: peft.get_peft_model(bfloat16(), rig.lora()), learning_rate=1e-6, max_steps=6)
    ).moved


def test_an_optimizer_that_makes_up_for_the_rounding():
    class WithMasters(torch.optim.AdamW):
        def __init__(self, parameters):
            super().__init__(parameters, 1e-6)
            self.masters = [each.detach().float() for each in self.param_groups[0]["params"]]
            self.inner = torch.optim.AdamW(self.masters, 1e-6)

        def step(self, closure=None):
            for master, weight in zip(self.masters, self.param_groups[0]["params"], strict=True):
                master.grad = weight.grad.float()
            self.inner.step()
            for master, weight in zip(self.masters, self.param_groups[0]["params"], strict=True):
                weight.data.copy_(master)

    def action():
        trainer = rig.build("SFT", TEXTS, model=bfloat16, max_steps=12)
        trainer.optimizer = WithMasters(trainer.model.model.layers.parameters())
        return rig.finish(trainer)

    assert untouched(action).moved


def test_a_run_whose_every_group_was_left_out_gets_one_message():
    run = proof.guarded(rig.scored("GRPO", [1.0, float("inf"), 0.0, 2.0], max_steps=2))
    assert run.messages == ["non-finite-reward"] and run.rules == ["non-finite-reward", "frozen-weights"]


def test_a_group_that_was_left_out_once_does_not_explain_a_later_standstill():
    batches = iter([[1.0, float("inf"), 0.0, 2.0], [1.0] * 4])
    run = proof.guarded(rig.scored("GRPO", lambda **_: next(batches), max_steps=2))
    assert run.messages == ["non-finite-reward", "frozen-weights"]
