"""A policy that differs from its own reference before any update."""

import pytest
import torch
import transformers

from integrations import proof
from integrations.proof import prove, untouched
from integrations.trl import rig
from integrations.trl.rig import PROMPTS, pair


def saved(tmp_path, seed=0, **dropout):
    """A random model gives all tokens nearly the same probability, so this one is sharpened."""
    words = proof.tokenizer()
    ids = {f"{name}_token_id": getattr(words, f"{name}_token_id") for name in ("pad", "bos", "eos")}
    torch.manual_seed(seed)
    config = transformers.GPT2Config(vocab_size=len(words), n_embd=16, n_layer=1, n_head=2, **ids, **dropout)
    model = transformers.GPT2LMHeadModel(config)
    model.transformer.ln_f.weight.data *= 40
    model.save_pretrained(folder := tmp_path / str(seed))
    return lambda **options: transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


def training(name, model, **settings):
    if name == "DPO":
        rows = [pair(chosen=" left" + rig.LONG, rejected=" right" + rig.LONG)] * 8
        return rig.training(name, rows, model=model, **settings)
    given = {"reward_funcs": rig.alternating}
    sizes = {"max_completion_length": 32, "per_device_train_batch_size": 8}
    return rig.training(name, PROMPTS, given=given, model=model, beta=0.04, **sizes, **settings)


@pytest.mark.parametrize("name", ["GRPO", "DPO", *proof.long_tail(*rig.GROUP_TRAINERS[1:])])
def test_dropout_in_the_policy(name, tmp_path):
    model = saved(tmp_path, embd_pdrop=0.5)
    prove(training(name, model, disable_dropout=False), "reference-mismatch", "warn", "0.5", "disable_dropout=True")
    untouched(training(name, model, disable_dropout=True), allow=["no-signal"])


def test_another_reference(tmp_path):
    policy, other = saved(tmp_path, embd_pdrop=0.5), saved(tmp_path, 1)
    rows = [pair()] * 4
    untouched(
        lambda: rig.finish(rig.build("DPO", rows, model=policy, given={"ref_model": other()}, disable_dropout=False))
    )


def test_a_reference_in_16_bits(tmp_path):
    model, rows = saved(tmp_path), [pair()] * 4
    untouched(lambda: rig.finish(rig.build("DPO", rows, model=model, given={"ref_model": model().bfloat16()})))


def test_a_resume(tmp_path):
    def resumed():
        options = {"save_strategy": "steps", "save_steps": 1, "learning_rate": 0.1, "output_dir": str(tmp_path / "out")}
        rig.build("DPO", [pair()] * 8, max_steps=1, **options).train()
        trainer = rig.build("DPO", [pair()] * 8, **options)
        trainer.train(resume_from_checkpoint=str(tmp_path / "out" / "checkpoint-1"))
        assert abs(trainer.state.log_history[1]["rewards/margins"]) > 0.01
        return rig.weights(trainer)

    untouched(resumed)
