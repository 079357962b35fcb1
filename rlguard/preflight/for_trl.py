"""Builds TRL's real trainer around a tiny random model, which is never run."""

import contextlib
import dataclasses
import importlib
from pathlib import Path
from typing import Any

from rlguard.adapters.datasets import _tables
from rlguard.adapters.trl import _prompt_limit
from rlguard.core import policy
from rlguard.core.errors import GuardError
from rlguard.preflight import columns
from rlguard.preflight.job import Job, Prepare
from rlguard.rules.base import Fault

_TRAINERS = {"dpo": "DPO", "reward": "Reward", "sft": "SFT", "kto": "KTO", "grpo": "GRPO"}
_READ_BY_TRL = {"prompt", "chosen", "rejected", "completion", "label", "text", "messages", "conversations"}
_LABELS = {"true": True, "1": True, "false": False, "0": False}


def has_limit(job: Job) -> bool:
    return job.kind != "grpo" or _prompt_limit.is_used_by(_classes("GRPO")[0])


def preparer(job: Job, roles: dict[str, str], tokenizer: Any, scratch: Path) -> Prepare:
    import transformers

    name = _TRAINERS[job.kind]
    trainer, config = _classes(name)
    kind = transformers.AutoModelForSequenceClassification if name == "Reward" else transformers.AutoModelForCausalLM
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    # Saved, because DPO reloads the reference model from its path.
    kind.from_config(transformers.LlamaConfig(vocab_size=8, num_labels=1, **sizes)).save_pretrained(scratch / "model")
    settings = {"use_cpu": True, "bf16": False, "report_to": "none", "gradient_checkpointing": False}
    setting = _prompt_limit.SETTING if name == "GRPO" else "max_length"
    given = {"reward_funcs": _no_reward} if name == "GRPO" else {}

    def build(dataset: Any, length: int) -> list[Fault]:
        args = config(output_dir=str(scratch / "out"), **settings, **{setting: length} if has_limit(job) else {})
        model = kind.from_pretrained(str(scratch / "model"))
        trainer(model=model, args=args, train_dataset=dataset, processing_class=tokenizer, **given)
        return []

    def prepare(table: Any, length: int) -> list[Fault]:
        dataset = _with_trls_names(table, roles)
        if name != "KTO" or "chosen" not in roles:
            return build(dataset, length)
        # KTO would unpair the rows and number them anew, so each side is tried by itself.
        found: list[Fault] = []
        for side in ("chosen", "rejected"):
            with policy.collecting() as faults, contextlib.suppress(GuardError):
                build(_one_side(dataset, side), length)
            found += (
                dataclasses.replace(each, cause=each.cause.replace("'completion'", repr(roles[side])))
                for each in faults
            )
        return found

    return prepare


def _classes(name: str) -> tuple[Any, Any]:
    home = importlib.import_module("trl")
    if not hasattr(home, f"{name}Trainer"):
        home = importlib.import_module(f"trl.experimental.{name.lower()}")
    return getattr(home, f"{name}Trainer"), getattr(home, f"{name}Config")


def _no_reward(completions: list[Any], **_: Any) -> list[float]:
    return [0.0] * len(completions)


def _with_trls_names(table: Any, roles: dict[str, str]) -> Any:
    names = {column: role for role, column in roles.items()}
    if "text" in roles and any(isinstance(cell, list) for cell in _tables.cells(table, roles["text"])):
        names[roles["text"]] = "conversations" if columns.plain(roles["text"]) == "conversations" else "messages"
    table = table.remove_columns([column for column in table.column_names if column in _READ_BY_TRL - set(names)])
    table = table.rename_columns(names)
    labels = list(_tables.cells(table, "label")) if "label" in roles else []
    if any(isinstance(label, str) for label in labels) and all(
        str(each).lower() in {*_LABELS, "none"} for each in labels
    ):
        return table.remove_columns("label").add_column("label", [_LABELS.get(str(each).lower()) for each in labels])
    return table


def _one_side(pairs: Any, side: str) -> Any:
    from trl import extract_prompt

    if "prompt" not in pairs.column_names:
        pairs = pairs.map(extract_prompt)
    other = "rejected" if side == "chosen" else "chosen"
    return (
        pairs.remove_columns(other)
        .rename_column(side, "completion")
        .add_column("label", [side == "chosen"] * len(pairs))
    )
