"""Describes what the user asked to check."""

import importlib.util
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from rlguard.rules.base import Fault, listing

TARGETS = (
    *(f"openrlhf-{kind}" for kind in ("rm", "dpo", "sft", "ppo")),
    *(f"trl-{kind}" for kind in ("dpo", "reward", "sft", "kto", "grpo")),
    "verl",
    "verl-sft",
    "skyrl",
)
PROMPTS_ONLY = ("openrlhf-ppo", "trl-grpo", "verl", "skyrl")

Prepare = Callable[[Any, int], Sequence[Fault]]
"""It runs the framework on a table at a length limit, and gives the faults that no guard has reported on the way."""


@dataclass(frozen=True)
class Job:
    sources: list[str]
    target: str
    tokenizer: str
    lengths: list[int]
    columns: dict[str, str]
    """It holds only those that the user named, by role."""
    chat_template: bool
    split: str
    sample: int | None
    seed: int
    input_template: str | None
    multiturn: bool
    keep: str | None
    rejects: str | None

    @property
    def data(self) -> str:
        """Return what a message calls the data."""
        return listing(self.sources)

    @property
    def framework(self) -> str:
        return self.target.partition("-")[0]

    @property
    def package(self) -> str | None:
        """Return None if the framework is not installed."""
        names = (self.framework, "skyrl_train") if self.framework == "skyrl" else (self.framework,)
        return next((name for name in names if getattr(importlib.util.find_spec(name), "origin", None)), None)

    @property
    def kind(self) -> str:
        return self.target.partition("-")[2]
