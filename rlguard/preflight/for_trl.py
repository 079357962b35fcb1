"""Builds TRL's real trainer around a tiny random model, which is never run."""

from pathlib import Path
from typing import Any

from rlguard.preflight.job import Job, Prepare

_TRAINERS = {"dpo": "DPO", "reward": "Reward", "sft": "SFT"}
_READ_BY_TRL = {"prompt", "chosen", "rejected", "completion", "text", "messages", "conversations"}


def preparer(job: Job, roles: dict[str, str], tokenizer: Any, scratch: Path) -> Prepare:
    import transformers
    import trl

    name = _TRAINERS[job.kind]
    kind = transformers.AutoModelForSequenceClassification if name == "Reward" else transformers.AutoModelForCausalLM
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    # Saved, because DPO reloads the reference model from its path.
    kind.from_config(transformers.LlamaConfig(vocab_size=8, num_labels=1, **sizes)).save_pretrained(scratch / "model")

    def prepare(table: Any, length: int) -> None:
        settings = {"use_cpu": True, "bf16": False, "report_to": "none", "gradient_checkpointing": False}
        args = getattr(trl, f"{name}Config")(output_dir=str(scratch / "out"), max_length=length, **settings)
        model = kind.from_pretrained(str(scratch / "model"))
        dataset = _with_trls_names(table, roles)
        getattr(trl, f"{name}Trainer")(model=model, args=args, train_dataset=dataset, processing_class=tokenizer)

    return prepare


def _with_trls_names(table: Any, roles: dict[str, str]) -> Any:
    names = {column: role for role, column in roles.items()}
    if "text" in roles and isinstance(table[0][roles["text"]], list):
        names[roles["text"]] = roles["text"] if roles["text"] == "conversations" else "messages"
    table = table.remove_columns([column for column in table.column_names if column in _READ_BY_TRL - set(names)])
    return table.rename_columns(names)
