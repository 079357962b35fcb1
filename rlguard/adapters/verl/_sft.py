"""Recognises verl's supervised trainers and datasets. The trainers are defined in the script that is run."""

import copy
import functools
from typing import Any

from rlguard.adapters import _callers
from rlguard.events import Dataset
from rlguard.patch.call import Call
from rlguard.patch.targets import Target

_READERS = ("__getitem__", "_build_messages", "_process_single_message", "_process_message_tokens")
CONSTRUCTORS = (
    "verl.utils.dataset.multiturn_sft_dataset:MultiTurnSFTDataset.__init__",
    Target("verl.utils.dataset.sft_dataset:SFTDataset.__init__", through="0.6.1"),
)


def is_trainer(candidate: object) -> bool:
    return any(cls.__name__.endswith("SFTTrainer") for cls in type(candidate).__mro__)


def chat(dataset: Any, row: int) -> Any:
    """Older releases keep the arrays that pandas gives, and unwrap a single message."""
    messages = dataset.messages[row]
    return (
        list(messages) if getattr(messages, "ndim", 0) == 1 else [messages] if isinstance(messages, dict) else messages
    )


def with_limit(dataset: Any, tokens: int, truncation: str = "right") -> Any:
    """Return a twin that shares the rows, and cuts them elsewhere."""
    twin = copy.copy(dataset)
    twin.max_length, twin.truncation, twin.is_rlguards_twin = tokens, truncation, True
    return twin


def item(dataset: Any, row: int) -> Any:
    """Return the row as verl makes it. The run has not come to it, so no guard on reading a row judges it."""
    return with_limit(dataset, dataset.max_length, dataset.truncation)[row]


def has_images(dataset: Any) -> bool:
    return getattr(dataset, "processor", None) is not None


def is_surveyed(dataset: Any) -> bool:
    """Return whether its rows are made by verl's own code, which can be asked about any of them beforehand."""
    return _callers.derives_from(dataset, "verl") and not _callers.first_override(dataset, _READERS, "verl")


def event(call: Call, **fields: Any) -> Dataset:
    """Describe the dataset whose constructor has run."""
    dataset = call.instance
    if getattr(dataset, "shuffle", False) and getattr(dataset, "max_samples", -1) == len(dataset):
        fields["numbering"] = "rows are counted in the random sample that max_samples has drawn"
    users_code = _callers.first_override(dataset, ("__init__",), "verl")
    return Dataset(
        length=len(dataset), evidence=lambda: functools.partial(row, dataset), users_code=users_code, **fields
    )


def row(dataset: Any, number: int) -> dict[str, Any]:
    """Return its columns for the evidence."""
    if hasattr(dataset, "messages"):
        return {"source_row": number, "text": chat(dataset, number)}
    return {"source_row": number, "prompt": dataset.prompts[number], "text": dataset.responses[number]}
