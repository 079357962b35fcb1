"""Makes a `swift sft` or `swift rlhf` command."""

from integrations import proof, tools

_PLUGIN = """
import math
from swift.rewards import ORM, orms

class Judge(ORM):
    calls = 0

    def __call__(self, completions, **_):
        self.calls += 1
        rewards = [float(sum(text.encode()) % 7) for text in completions]
        return {returned}

class Absent(ORM):
    def __call__(self, completions, **_):
        return [None] * len(completions)

orms.update(judge=Judge, absent=Absent)
"""


def command(task, rows=None, weights=None, returned="rewards", answer=None, **settings):
    """`returned` is the expression that GRPO's reward function returns. `answer` has more keys for each answer."""
    table = []
    for number, (prompt, chosen, rejected) in enumerate(rows or tools.triples()):
        question, reply = proof.chat(prompt, chosen)
        more = {"sft": {}, "grpo": {}, "kto": {"label": number % 2 == 0}}.get(task, {"rejected_response": rejected})
        table.append({"messages": [question] if task == "grpo" else [question, reply | (answer or {})], **more})
    options = {
        "model": "model",
        "model_type": "llama",
        "template": "chatml",
        "tuner_type": "full",
        "torch_dtype": "float32",
        "dataset": "rows.jsonl",
        "max_length": tools.LIMIT,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 1,
        "num_train_epochs": 1,
        "learning_rate": 0.001,
        "weight_decay": 0,
        "dataloader_num_workers": 0,
        "logging_steps": 1,
        "report_to": "none",
        "output_dir": "saved",
        **dict.fromkeys(["use_cpu", "use_hf", "save_only_model"], True),
        **dict.fromkeys(["bf16", "fp16", "add_version", "check_model"], False),
    }
    if task != "sft":
        options["rlhf_type"] = task
    if task == "grpo":
        options |= {"external_plugins": "judge.py", "reward_funcs": "judge", "num_generations": 4, "max_steps": 12}
        options |= {"per_device_train_batch_size": 8, "max_completion_length": 6, "use_vllm": False, "beta": 0}
    else:
        options["truncation_strategy"] = "right"
    flags = [word for name, value in (options | settings).items() for word in (f"--{name}", *str(value).split())]
    files = {"rows.jsonl": tools.as_lines(table), "judge.py": _PLUGIN.format(returned=returned)}
    verb = "sft" if task == "sft" else "rlhf"
    return tools.Command("swift.cli.main", [verb, *flags], files, weights, forks_as=(f"swift.cli.{verb}", *flags))
