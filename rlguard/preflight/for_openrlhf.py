"""Builds OpenRLHF's datasets as its commands do."""

import functools
import importlib.util
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from rlguard.adapters.openrlhf import _prompt_limit
from rlguard.core.channel import Channel
from rlguard.core.run import Run
from rlguard.preflight.job import Job, Prepare
from rlguard.rules.base import Fault

_SFT_TEMPLATE = "User: {}\nAssistant: "
"""This is the default of train_sft, which cannot be imported without a GPU stack."""


def preparer(job: Job, roles: dict[str, str], tokenizer: Any, scratch: Path) -> Prepare:
    from openrlhf.datasets import PromptDataset, RewardDataset, SFTDataset

    keys = {f"{role}_key": roles.get(role) for role in ("prompt", "chosen", "rejected")}
    keys |= {"input_key": roles.get("prompt"), "output_key": roles.get("completion")}
    settings = SimpleNamespace(**keys, apply_chat_template=job.chat_template)
    # Older releases read args.prompt_key, newer ones args.data.prompt_key.
    strategy = SimpleNamespace(args=SimpleNamespace(**vars(settings), data=settings), is_rank_0=bool)

    def prepare(table: Any, length: int) -> list[Fault]:
        if job.kind == "ppo":
            prompts = PromptDataset(table, tokenizer, strategy, job.input_template)
            # In a run, that is checked once DeepSpeed is up and the loader is made.
            limit = SimpleNamespace(**{_limit_setting(): length})
            Run(Channel()).emit(_prompt_limit.survey(prompts, limit), "rlguard check")
            return []
        if job.kind == "sft":
            template = _SFT_TEMPLATE if job.input_template is None else job.input_template
            SFTDataset(table, tokenizer, length, strategy, template, num_processors=None, multiturn=job.multiturn)
        else:
            RewardDataset(
                table, tokenizer, length, strategy, job.input_template, job.kind == "dpo", num_processors=None
            )
        return []

    return prepare


@functools.cache
def _limit_setting() -> str:
    """The command's parser is made only when it is run."""
    spec: Any = importlib.util.find_spec("openrlhf.cli.train_ppo_ray")
    return "prompt_max_len" if "--prompt_max_len" in spec.loader.get_source(spec.name) else "max_len"
