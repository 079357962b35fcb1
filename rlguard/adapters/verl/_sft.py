"""verl's supervised trainers. They are defined in the script that is run, which no import hook sees."""

import copy
from typing import Any

from rlguard.adapters import _callers
from rlguard.patch.targets import Target
from rlguard.rules.base import Source

_READERS = ("__getitem__", "_build_messages", "_process_single_message", "_process_message_tokens")
CONSTRUCTORS = (
    "verl.utils.dataset.multiturn_sft_dataset:MultiTurnSFTDataset.__init__",
    Target("verl.utils.dataset.sft_dataset:SFTDataset.__init__", None),
)


def is_trainer(candidate: object) -> bool:
    return any(cls.__name__.endswith("SFTTrainer") for cls in type(candidate).__mro__)


def chat(dataset: Any, row: int) -> Any:
    """Older releases keep the arrays that pandas gives, and unwrap a single message."""
    messages = dataset.messages[row]
    return (
        list(messages) if getattr(messages, "ndim", 0) == 1 else [messages] if isinstance(messages, dict) else messages
    )


def with_limit(dataset: Any, tokens: int) -> Any:
    """A twin that shares the rows, and cuts them elsewhere."""
    twin = copy.copy(dataset)
    twin.max_length, twin.truncation = tokens, "right"
    return twin


def is_surveyed(dataset: Any) -> bool:
    """Whether its rows are made by verl's own code, which can be asked about any of them beforehand."""
    return _callers.derives_from(dataset, "verl") and not _callers.first_override(dataset, _READERS, "verl")


def source(dataset: Any) -> Source:
    def read(row: int) -> dict[str, Any]:
        if hasattr(dataset, "messages"):
            return {"source_row": row, "text": chat(dataset, row)}
        return {"source_row": row, "prompt": dataset.prompts[row], "text": dataset.responses[row]}

    return read
