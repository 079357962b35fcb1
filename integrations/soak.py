"""Healthy runs on real weights, long enough for every threshold to act: no warning, and the same bits as unguarded."""

import contextlib
import hashlib
import io
import itertools
import sys

import peft
import torch
import transformers

from integrations import proof
from integrations.trl import rig

STEPS, WARM_UP = 20, 4
PAIRS = [(a, b) for a in range(2, 10) for b in range(2, 7)]


def question(a, b):
    return proof.chat(f"What is {a} plus {b}?")


def answer(total):
    return [{"role": "assistant", "content": f"It is {total}."}]


def is_right(completions, total, **_):
    return [float(str(each) in text[0]["content"]) for text, each in zip(completions, total, strict=True)]


def is_short(completions, **_):
    return [-len(text[0]["content"]) / 64 for text in completions]


ROWS = {
    "SFT": [{"prompt": question(a, b), "completion": answer(a + b)} for a, b in PAIRS],
    "DPO": [{"prompt": question(a, b), "chosen": answer(a + b), "rejected": answer(a + b + 1)} for a, b in PAIRS],
    "GRPO": [{"prompt": question(a, b), "total": a + b} for a, b in PAIRS],
}


def run(name, with_lora):
    def model():
        base = transformers.AutoModelForCausalLM.from_pretrained(proof.SMOL, dtype=torch.float32)
        return peft.get_peft_model(base, rig.lora()) if with_lora else base

    given = {"processing_class": transformers.AutoTokenizer.from_pretrained(proof.SMOL)}
    settings = {"max_steps": STEPS, "warmup_steps": WARM_UP, "lr_scheduler_type": "cosine"}
    settings |= {"learning_rate": 1e-4 if with_lora else 1e-6, "gradient_accumulation_steps": 2}
    settings |= {"per_device_train_batch_size": 1}
    if name == "GRPO":
        given["reward_funcs"], settings["max_completion_length"] = [is_right, is_short], 8
    with contextlib.redirect_stdout(io.StringIO()):
        result = rig.finish(rig.build(name, ROWS[name], model=model, given=given, **settings))
    assert result.moved and result.finite
    return hashlib.sha256(result.weights.numpy()).hexdigest(), result.losses


if __name__ == "__main__":
    for name, with_lora in itertools.product(sys.argv[1:] or ROWS, (False, True)):
        proof.untouched(lambda: run(name, with_lora), allow=["dead-reward"], quiet=True)  # noqa: B023
        print(f"{name}, {'LoRA' if with_lora else 'all weights'}: {STEPS} steps, quiet, the same bits", flush=True)
