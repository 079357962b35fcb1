"""Makes a `llamafactory-cli train` command."""

import json

from integrations import tools

# LLaMA-Factory imports these for sound and video. Text needs neither, and PyPI's torchaudio is built for CUDA.
STAND_INS = {"torchaudio.py": ""}


def command(stage, rows=None, weights=None, **settings):
    columns = {"prompt": "prompt", "response": "chosen"} | ({"kto_tag": "good"} if stage == "kto" else {})
    if is_paired := stage in ("dpo", "rm"):
        columns = {name: name for name in ("prompt", "chosen", "rejected")}
    table = [
        {"prompt": prompt, "chosen": chosen, "rejected": rejected, "good": number % 2 == 0}
        for number, (prompt, chosen, rejected) in enumerate(rows or tools.triples())
    ]
    config = {
        "stage": stage,
        "do_train": True,
        "model_name_or_path": "model",
        "finetuning_type": "full",
        "dataset": "rows",
        "dataset_dir": ".",
        "template": "chatml",
        "cutoff_len": tools.LIMIT,
        "per_device_train_batch_size": 2,
        "num_train_epochs": 1,
        "learning_rate": 0.001,
        "use_cpu": True,
        "logging_steps": 1,
        "report_to": "none",
        "save_strategy": "no",
        "output_dir": "saved",
    }
    files = {
        "rows.jsonl": tools.as_lines(table),
        "dataset_info.json": json.dumps(
            {"rows": {"file_name": "rows.jsonl", "columns": columns, "ranking": is_paired}}
        ),
        "config.yaml": json.dumps(config | settings),
    }
    return tools.Command("llamafactory.cli", ["train", "config.yaml"], files | STAND_INS, weights)
