"""Makes an `axolotl train` command."""

import json

from integrations import proof, tools

# Axolotl imports it, and only a quantised model would use it. PyPI's build is for CUDA.
STAND_INS = {
    "bitsandbytes.py": """
import sys
from types import ModuleType

__version__ = "0.50.2"
nn = sys.modules["bitsandbytes.nn"] = ModuleType("bitsandbytes.nn")
vars(nn).update({name: type(name, (), {}) for name in "Int8Params Linear4bit Linear8bitLt Params4bit".split()})
"""
}
LORA = {"adapter": "lora", "lora_r": 4, "lora_alpha": 8, "lora_target_linear": True} | dict.fromkeys(
    ["lora_mlp_kernel", "lora_qkv_kernel", "lora_o_kernel"], False
)


def command(task, rows=None, weights=None, returned="rewards", dataset=None, functions=("judge",), **settings):
    """`returned` is the expression that GRPO's reward function returns. `dataset` has more of its settings."""
    table = [_row(task, *each) for each in rows or tools.triples()]
    kind = {"sft": {"type": "chat_template"}, "dpo": {"type": "chat_template.default"}, "grpo": {}}[task]
    config = {
        "base_model": "model",
        "datasets": [{"path": "rows.jsonl", "ds_type": "json", "split": "train", **kind, **(dataset or {})}],
        "chat_template": "chatml",
        "sequence_len": tools.LIMIT,
        "excess_length_strategy": "truncate",
        "micro_batch_size": 2,
        "gradient_accumulation_steps": 1,
        "num_epochs": 1,
        "learning_rate": 0.001,
        "optimizer": "adamw_torch",
        "warmup_steps": 0,
        "float32": True,
        "bf16": False,
        "fp16": False,
        "seed": 0,
        "dataset_num_proc": 1,
        "dataloader_num_workers": 0,
        "logging_steps": 1,
        "save_strategy": "no",
        "output_dir": "saved",
    }
    if task != "sft":
        config["rl"] = task
    if task == "grpo":
        generation = {"num_generations": 4, "max_completion_length": 6, "use_vllm": False, "beta": 0.0}
        config |= {"micro_batch_size": 8, "max_steps": 12}
        config["trl"] = generation | {"reward_funcs": [f"rewards.{name}" for name in functions]}
    files = {
        "rows.jsonl": tools.as_lines(table),
        "rewards.py": tools.REWARDS.format(returned=returned),
        "config.yaml": json.dumps(config | settings),
    }
    arguments = ["train", "config.yaml", "--launcher", "python"]
    return tools.Command(
        "axolotl.cli.main", arguments, files | STAND_INS, weights, ("axolotl.cli.train", "config.yaml")
    )


def _row(task, prompt, chosen, rejected):
    question, good = proof.chat(prompt, chosen)
    if task == "dpo":
        return {"messages": [question], "chosen": good, "rejected": good | {"content": rejected}}
    return {"messages": [question, good]} if task == "sft" else {"prompt": [question]}
