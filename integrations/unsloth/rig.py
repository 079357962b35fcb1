"""Makes a command that runs script.py."""

import json
import os
from pathlib import Path

from integrations import proof, tools

os.environ.update(UNSLOTH_ALLOW_CPU="1", TORCHDYNAMO_DISABLE="1")
TURNS = ["<|im_start|>user\n", "<|im_start|>assistant\n"]


def chats(rows=None, start="", end="<|im_end|>\n"):
    """Render the rows by hand, as Unsloth's users do."""
    return [
        {"text": f"{start}{TURNS[0]}{prompt}<|im_end|>\n{TURNS[1]}{answer}{end}"}
        for prompt, answer, _ in rows or tools.triples()
    ]


def pairs(rows=None):
    return [dict(zip(("prompt", "chosen", "rejected"), row, strict=True)) for row in rows or tools.triples()]


def command(
    trainer, rows=None, weights=None, returned="rewards", functions=("judge",), responses_only=None, **settings
):
    prompts = [{"prompt": proof.chat(prompt)} for prompt, _, _ in tools.triples()]
    defaults = {
        "output_dir": "saved",
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 1,
        "num_train_epochs": 1,
        "learning_rate": 0.001,
        "weight_decay": 0,
        "optim": "adamw_torch",
        "use_cpu": True,
        "bf16": False,
        "gradient_checkpointing": False,
        "report_to": "none",
        "save_strategy": "no",
    }
    defaults |= {
        "SFT": {"max_seq_length": tools.LIMIT, "dataset_num_proc": 1},
        "DPO": {"max_length": tools.LIMIT, "truncation_mode": "keep_start", "dataset_num_proc": 1},
        "GRPO": {"per_device_train_batch_size": 8, "num_generations": 4, "max_completion_length": 6, "max_steps": 12},
    }[trainer]
    case = {
        "trainer": trainer,
        "rows": rows or {"SFT": chats(), "DPO": pairs(), "GRPO": prompts}[trainer],
        "settings": defaults | settings,
        "functions": functions,
        "responses_only": responses_only,
    }
    files = {
        "case.json": json.dumps(case),
        "rewards.py": tools.REWARDS.format(returned=returned),
        "train.py": Path(__file__).with_name("script.py").read_text(),
    }
    return tools.Command("train", [], files, weights)
