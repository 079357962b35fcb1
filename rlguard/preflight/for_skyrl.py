"""Builds SkyRL's PromptDataset."""

import importlib
from pathlib import Path
from typing import Any

from rlguard.preflight import data
from rlguard.preflight.job import Job, Prepare
from rlguard.rules.base import Fault


def preparer(job: Job, roles: dict[str, str], tokenizer: Any, scratch: Path) -> Prepare:
    module = importlib.import_module(f"{'skyrl.train' if job.package == 'skyrl' else job.package}.dataset.dataset")

    def prepare(table: Any, length: int) -> list[Fault]:
        with data.as_parquet(table, scratch) as file:
            module.PromptDataset([str(file)], tokenizer, length, num_workers=1, prompt_key=roles["prompt"])
        return []

    return prepare
