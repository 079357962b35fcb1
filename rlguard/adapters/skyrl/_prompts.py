"""Traces a prompt's uid, which counts the rows that the length filter left, to its row in the user's files."""

from collections.abc import Sequence
from typing import Any

from rlguard.adapters import _callers
from rlguard.adapters.datasets import _tables
from rlguard.adapters.skyrl._layout import PACKAGES


def source_rows(dataset: Any, uids: Sequence[str]) -> list[int | None] | None:
    if not _is_skyrls(dataset):
        return None
    positions = _tables.positions(dataset.dataframe)
    # The `resampling` repair marks a copy of a group with #.
    numbers = [str(uid).partition("#")[0] for uid in uids]
    return [int(positions[int(each)]) if each.isdecimal() and int(each) < len(positions) else None for each in numbers]


def holds(dataset: Any, uid: str, prompt: Any) -> bool:
    known = _is_skyrls(dataset) and uid.isdecimal() and int(uid) < len(dataset)
    return bool(known and dataset.dataframe[int(uid)][dataset.prompt_key] == prompt)


def _is_skyrls(dataset: Any) -> bool:
    methods = ("__getitem__", "_read_files_and_tokenize")
    return hasattr(dataset, methods[1]) and not _callers.first_override(dataset, methods, *PACKAGES)
