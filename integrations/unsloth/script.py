"""A user's script for Unsloth, which reads its case from case.json. It runs on Unsloth's real patches.

Unsloth's model loader needs a GPU. So the model is transformers' own, and this applies the patches as the loader does.
"""

import json
from pathlib import Path

import unsloth  # noqa: F401 (it must come first)

# isort: split
import transformers
import trl
from datasets import Dataset
from unsloth import chat_templates
from unsloth import trainer as unsloths_trainer
from unsloth.models import _utils, rl

rl.patch_trl_rl_trainers()
unsloths_trainer._patch_trl_trainer()
_utils.patch_gradient_accumulation_fix(transformers.Trainer)
transformers.LlamaForCausalLM.for_training = transformers.LlamaForCausalLM.for_inference = lambda *_, **__: None

if __name__ == "__main__":
    case = json.loads(Path("case.json").read_text())
    transformers.set_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained("model")
    tokenizer = transformers.AutoTokenizer.from_pretrained("model")
    given = {"processing_class": tokenizer, "train_dataset": Dataset.from_list(case["rows"])}
    if case["trainer"] == "DPO":
        given["ref_model"] = transformers.AutoModelForCausalLM.from_pretrained("model")
    if case["trainer"] == "GRPO":
        given["reward_funcs"] = [getattr(__import__("rewards"), name) for name in case["functions"]]
    args = getattr(trl, f"{case['trainer']}Config")(**case["settings"])
    trainer = getattr(trl, f"{case['trainer']}Trainer")(model=model, args=args, **given)
    assert type(trainer).__name__.startswith("Unsloth")
    if case["responses_only"]:
        trainer = chat_templates.train_on_responses_only(trainer, *case["responses_only"], num_proc=1)
    trainer.train()
    trainer.save_model()
    trainer.save_state()
