"""Builds verl's RLHFDataset with its length filter on, or its SFT dataset with truncation on."""

import importlib.util
from pathlib import Path
from typing import Any

from rlguard.core.errors import InputError
from rlguard.preflight import data
from rlguard.preflight.job import Job, Prepare
from rlguard.rules.base import Fault


def preparer(job: Job, roles: dict[str, str], tokenizer: Any, scratch: Path) -> Prepare:
    from omegaconf import OmegaConf

    dataset, settings, limit = _for_sft(roles) if job.kind == "sft" else _for_prompts(roles)

    def prepare(table: Any, length: int) -> list[Fault]:
        with data.as_parquet(table, scratch) as file:
            dataset(str(file), tokenizer, OmegaConf.create(settings | {limit: length, "cache_dir": str(file.parent)}))
        return []

    return prepare


def _for_prompts(roles: dict[str, str]) -> tuple[Any, dict[str, Any], str]:
    from verl.utils.dataset.rl_dataset import RLHFDataset

    settings = {"prompt_key": roles["prompt"], "filter_overlong_prompts": True, "filter_overlong_prompts_workers": 1}
    return RLHFDataset, settings, "max_prompt_length"


def _for_sft(roles: dict[str, str]) -> tuple[Any, dict[str, Any], str]:
    if "text" in roles:
        from verl.utils.dataset.multiturn_sft_dataset import MultiTurnSFTDataset

        key = {"messages_key": roles["text"]}
        return MultiTurnSFTDataset, {**key, "multiturn": key, "truncation": "right"}, "max_length"
    if not importlib.util.find_spec("verl.utils.dataset.sft_dataset"):
        raise InputError("this release of verl reads whole chats only; put each row's messages in one column")
    from verl.utils.dataset.sft_dataset import SFTDataset

    keys = {"prompt_key": roles["prompt"], "response_key": roles["completion"]}
    return SFTDataset, keys | {"truncation": "right"}, "max_length"
