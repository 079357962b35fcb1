"""Builds verl's RLHFDataset with its length filter on."""

import tempfile
from pathlib import Path
from typing import Any

from rlguard.preflight.job import Job, Prepare


def preparer(job: Job, roles: dict[str, str], tokenizer: Any, scratch: Path) -> Prepare:
    import datasets
    from omegaconf import OmegaConf
    from verl.utils.dataset.rl_dataset import RLHFDataset

    def prepare(table: Any, length: int) -> None:
        with tempfile.TemporaryDirectory(dir=scratch, ignore_cleanup_errors=True) as folder:
            datasets.config.HF_DATASETS_CACHE = folder
            table.to_parquet(f"{folder}/shard.parquet")
            settings = {"prompt_key": roles["prompt"], "max_prompt_length": length, "cache_dir": folder}
            config = OmegaConf.create(
                settings | {"filter_overlong_prompts": True, "filter_overlong_prompts_workers": 1}
            )
            RLHFDataset(f"{folder}/shard.parquet", tokenizer, config)

    return prepare
