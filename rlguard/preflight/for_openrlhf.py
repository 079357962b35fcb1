"""Builds OpenRLHF's datasets as train_rm, train_dpo and train_sft do."""

from pathlib import Path
from types import SimpleNamespace
from typing import Any

from rlguard.preflight.job import Job, Prepare

_SFT_TEMPLATE = "User: {}\nAssistant: "
"""The default of train_sft, which cannot be imported without a GPU stack."""


def preparer(job: Job, roles: dict[str, str], tokenizer: Any, scratch: Path) -> Prepare:
    from openrlhf.datasets import RewardDataset, SFTDataset

    keys = {f"{role}_key": roles.get(role) for role in ("prompt", "chosen", "rejected")}
    keys |= {"input_key": roles.get("prompt"), "output_key": roles.get("completion")}
    settings = SimpleNamespace(**keys, apply_chat_template=job.chat_template)
    # Older releases read args.prompt_key, newer ones args.data.prompt_key.
    strategy = SimpleNamespace(args=SimpleNamespace(**vars(settings), data=settings))

    def prepare(table: Any, length: int) -> None:
        if job.kind == "sft":
            template = _SFT_TEMPLATE if job.input_template is None else job.input_template
            SFTDataset(table, tokenizer, length, strategy, template, num_processors=None, multiturn=job.multiturn)
        else:
            RewardDataset(
                table, tokenizer, length, strategy, job.input_template, job.kind == "dpo", num_processors=None
            )

    return prepare
