"""Nothing that is not finite is saved: whoever saves it, and whichever tensor it is in."""

import json
import math
import sys
from pathlib import Path

import pytest
import torch
from transformers import TrainerCallback

from integrations import proof
from integrations.proof import prove, untouched
from integrations.trl import rig
from integrations.trl.rig import training

RULE = "non-finite-step"
TEXTS = [{"text": f"Door {number} is on the left"} for number in range(8)]
SAVES = {
    "save_model": lambda trainer, folder: trainer.save_model(folder),
    "save_pretrained": lambda trainer, folder: trainer.model.save_pretrained(folder),
    "accelerate": lambda trainer, folder: trainer.accelerator.save_model(trainer.model, folder),
}


def is_finite_on_disk(folder):
    from safetensors.torch import load_file

    (path,) = folder.glob("*.safetensors")
    return all(tensor.isfinite().all() for tensor in load_file(path).values())


def keeping_a_copy(folder, save, ruin=None, model=None, given=None):
    """A callback saves after each step. `ruin` gives a tensor that gets a NaN before the third save."""

    def action():
        trainer = rig.build("SFT", TEXTS, model=model, given=given, max_steps=3)

        class Saves(TrainerCallback):
            def on_step_end(self, args, state, control, **_):
                if ruin and state.global_step == 3:
                    ruin(trainer.model).data.view(-1)[0] = math.nan
                SAVES[save](trainer, str(folder))

        trainer.add_callback(Saves())
        return rig.finish(trainer)

    return action


def with_extras(value=0.0):
    model = rig.load()
    model.frozen = torch.nn.Parameter(torch.full((2,), value), requires_grad=False)
    model.register_buffer("kept", torch.full((2,), value))
    model.register_buffer("scratch", torch.full((2,), math.nan), persistent=False)
    return model


@pytest.mark.parametrize("save", SAVES)
def test_a_callbacks_good_copy_is_not_overwritten(tmp_path, save):
    action = keeping_a_copy(tmp_path, save, lambda model: model.model.norm.weight)
    action()
    assert not is_finite_on_disk(tmp_path)
    message = str(proof.guarded(action).result.error)
    assert is_finite_on_disk(tmp_path) and "a save is due" in message and "in model.norm.weight" in message
    untouched(keeping_a_copy(tmp_path, save))


@proof.needs(rig.HAS_PEFT, "PEFT in its environment")
def test_an_adapter(tmp_path):
    def trained(model):
        return next(each for each in model.parameters() if each.requires_grad)

    action = keeping_a_copy(tmp_path, "save_pretrained", trained, given={"peft_config": rig.lora()})
    assert proof.guarded(action).result.error.rule == RULE and is_finite_on_disk(tmp_path)


@pytest.mark.parametrize("name", ["frozen", "kept"])
def test_a_tensor_that_is_not_trained(tmp_path, name):
    action = keeping_a_copy(tmp_path, "save_model", lambda model: getattr(model, name), with_extras)
    prove(action, RULE, "raise", f"in {name}", "the trained tensors are finite")
    assert is_finite_on_disk(tmp_path)


def test_one_that_was_never_finite_is_named_at_the_start():
    action = training("SFT", TEXTS, model=lambda: with_extras(math.nan), max_steps=9)
    prove(action, RULE, "raise", "after 1 optimizer step", "already so when the run began")
    assert "weights finite" not in proof.summary(action, "warn")


def test_a_mask_of_infinities_and_a_buffer_that_is_not_saved(tmp_path):
    untouched(keeping_a_copy(tmp_path, "save_model", model=lambda: with_extras(-math.inf)))


def test_packed_weights_whose_bits_read_as_nan():
    """bitsandbytes stores 4-bit weights in a float tensor, so that FSDP can shard them."""

    def model():
        model = rig.load()
        model.packed = torch.nn.Module()
        model.packed.quant_state = object()
        bits = torch.full((4,), 255, dtype=torch.uint8)
        model.packed.weight = torch.nn.Parameter(bits.view(torch.bfloat16), requires_grad=False)
        return model

    untouched(training("SFT", TEXTS, model=model))


def test_a_script_that_saves_whatever_happens(tmp_path):
    def action():
        trainer = rig.build("SFT", TEXTS, model=lambda: rig.load().half(), optim="adamw_torch")
        trainer.save_model(str(tmp_path))
        try:
            trainer.train()
        finally:
            trainer.save_model(str(tmp_path))

    assert proof.guarded(action).result.error.rule == RULE and is_finite_on_disk(tmp_path)


def test_a_save_after_training_keeps_the_summary(tmp_path):
    def action():
        trainer = rig.build("SFT", TEXTS)
        trainer.train()
        trainer.save_model(str(tmp_path))

    assert "weights finite; 0 of 2 steps skipped; weights moved (SFTTrainer)" in proof.summary(action)


@pytest.mark.parametrize("rate", [0.0, 0.01])
def test_layers_that_are_frozen_in_turn(rate):
    class Turns(TrainerCallback):
        def on_step_begin(self, args, state, control, model, **_):
            attention = model.requires_grad_(False).model.layers[0].self_attn
            (attention.q_proj if state.global_step % 2 else attention.k_proj).requires_grad_(True)

    action = training("SFT", TEXTS, given={"callbacks": [Turns()]}, learning_rate=rate, max_steps=12)
    if rate:
        untouched(action)
    else:
        prove(action, "frozen-weights", "warn", "the learning rate is 0")
    assert ("weights moved" in proof.summary(action)) == bool(rate)


@pytest.mark.parametrize("rate", [2e-4, *proof.long_tail(1e-6)])
def test_bfloat16_resumed_late_in_its_decay(tmp_path, rate):
    def run(resume):
        saving = {"save_strategy": "steps", "save_steps": 68, "output_dir": str(tmp_path), "logging_steps": 100}
        settings = {"learning_rate": rate, "lr_scheduler_type": "cosine", "max_steps": 76, "optim": "adamw_torch"}
        trainer = rig.build("SFT", TEXTS, model=lambda: rig.load().bfloat16(), **saving, **settings)
        trainer.train(resume_from_checkpoint=resume)
        return rig.weights(trainer)

    assert proof.guarded(lambda: run(None)).rules == ["lost-update"] * (rate < 1e-5)
    untouched(lambda: run(str(tmp_path / "checkpoint-68")))  # it ends an epoch


@pytest.mark.processes
@proof.needs(rig.TRANSFORMERS >= (5, 27), "layer-wise scheduler that works with this torch")
@pytest.mark.long_tail
def test_an_optimizer_that_updates_in_the_backward_pass():
    done = proof.python("-m", "integrations.trl.layer_wise", variables={"PYTHONPATH": Path(sys.prefix, "extras")})
    assert done.returncode == 0, done.stderr
    bare, guarded, printed, summary = json.loads(done.stdout.splitlines()[-1])
    assert (bare, guarded) == ({"checkpoint-6": False}, {"checkpoint-2": True})
    assert "weights are not finite" in printed and "sound" not in printed
    assert "guarded and clean" in summary and "0 of 6 steps skipped; weights moved" in summary
