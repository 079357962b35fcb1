"""verl's supervised trainers. They are defined in the script that is run, which no import hook sees."""

from typing import Any

from rlguard.frameworks import _callers

_READERS = ("__getitem__", "_build_messages", "_process_single_message", "_process_message_tokens")


def is_trainer(candidate: object) -> bool:
    return any(cls.__name__.endswith("SFTTrainer") for cls in type(candidate).__mro__)


def is_surveyed(dataset: Any) -> bool:
    """Whether its rows are made by verl's own code, which can be asked about any of them beforehand."""
    return _callers.derives_from(dataset, "verl") and not _callers.first_override(dataset, _READERS, "verl")
