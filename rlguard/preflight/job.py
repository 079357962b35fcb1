"""What the user asked to check."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

TARGETS = ("openrlhf-rm", "openrlhf-dpo", "openrlhf-sft", "trl-dpo", "trl-reward", "trl-sft", "verl")

Prepare = Callable[[Any, int], None]
"""Runs the framework on a table at a length limit."""


@dataclass(frozen=True)
class Job:
    data: str
    target: str
    tokenizer: str
    lengths: list[int]
    columns: dict[str, str]
    """Only those that the user named, by role."""
    chat_template: bool
    split: str
    sample: int | None
    seed: int
    input_template: str | None
    multiturn: bool

    @property
    def framework(self) -> str:
        return self.target.partition("-")[0]

    @property
    def kind(self) -> str:
        return self.target.partition("-")[2]
