"""Finds exactly the rows for which `dataset[i]` has equal ids and masks on both sides, faster than reading each."""

import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from rlguard.adapters import _callers
from rlguard.adapters.openrlhf import _own_items
from rlguard.adapters.openrlhf._byte_screen import ByteScreen
from rlguard.adapters.transformers import _vocabulary
from rlguard.core import signals

_CHUNK = 256
_COLUMNS = ("prompts", "chosens", "rejects", "extras")
_SPOT_CHECKS = 4
_QUIET_SECONDS = 3
_REREADINGS = 16
"""A subclass that draws its negatives at random serves a pair alike only some of the time."""


class _Unexpected(Exception):
    """This release's __getitem__ does something that the fast search does not model."""


class Found(NamedTuple):
    was_cut: dict[int, bool]
    """For each identical row, whether its two sides differ in what the length limit cuts off."""
    is_final: bool = True
    """False if a subclass's __getitem__ may serve these rows otherwise."""


def identical_rows(dataset: Any) -> Found:
    with _vocabulary.left_as_found(dataset.tokenizer):
        if _callers.defined_in(dataset.__getitem__, "openrlhf"):
            return Found(_search(dataset))
        if twin := _own_items.Twin.of(dataset):
            with _own_items.random_state_left_as_found():
                found = _read_each(twin.dataset)
                steady = all(_served_identical(twin.dataset, row) for row in found for _ in range(_REREADINGS))
            return Found(found, steady and not twin.has_changed())
        # The user's code must not run, so only OpenRLHF's part of the work can be judged.
        stock: Any = next(cls for cls in type(dataset).__mro__ if cls.__module__.startswith("openrlhf."))
        if not _callers.defined_in(stock.__getitem__, "openrlhf"):
            return Found({})
        plain = object.__new__(stock)
        vars(plain).update(vars(dataset))
        return Found(_search(plain), is_final=False)


def _search(dataset: Any) -> dict[int, bool]:
    try:
        return _search_in_batches(dataset)
    except _Unexpected as error:
        signals.pass_on(error)
        return _read_each(dataset)


def _read_each(dataset: Any) -> dict[int, bool]:
    return {
        row: dataset.chosens[row] != dataset.rejects[row] and dataset[row][0].shape[-1] >= dataset.max_length
        for rows in _chunks(dataset)
        for row in rows
        if _served_identical(dataset, row)
    }


def _served_identical(dataset: Any, row: int) -> bool:
    try:
        chosen, chosen_mask, rejected, rejected_mask, *_ = dataset[row]
        return bool(chosen.equal(rejected) and chosen_mask.equal(rejected_mask))
    except (TypeError, AttributeError, ValueError) as error:  # `malformed-row`, or a subclass's own form
        signals.pass_on(error)
        return False


def _search_in_batches(dataset: Any) -> dict[int, bool]:
    tokenizer, limit = dataset.tokenizer, dataset.max_length

    def encode(texts: list[str]) -> Any:
        options = {"max_length": limit, "truncation": True, "add_special_tokens": False, "return_attention_mask": False}
        return tokenizer(texts, **options)["input_ids"] if texts else []

    screen = ByteScreen.of(tokenizer)
    found: dict[int, bool] = {}
    for rows in _chunks(dataset):
        pairs = _texts(dataset, rows)
        same = {row: False for row, (chosen, rejected) in pairs.items() if chosen == rejected}
        unsure = {row: pair for row, pair in pairs.items() if pair[0] != pair[1]}
        if screen:
            collapsed, unsure = screen.sort(unsure, limit - 1, encode)
            same |= dict.fromkeys(collapsed, True)
        ids = encode([text for pair in unsure.values() for text in pair])
        # The last token kept is overwritten with EOS.
        same |= {
            row: len(chosen) >= limit
            for row, chosen, rejected in zip(unsure, ids[::2], ids[1::2], strict=True)
            if chosen[:-1] == rejected[:-1]
        }
        found |= sorted(same.items())

    # A fork may treat the ids differently after tokenising them.
    for row in [*list(found)[:_SPOT_CHECKS], *range(min(_SPOT_CHECKS, len(dataset.chosens)))]:
        if _served_identical(dataset, row) != (row in found):
            raise _Unexpected
    return found


class _TextRecorder:
    """Stands in for the tokenizer, so that the dataset's own __getitem__ builds the texts."""

    def __init__(self, tokenizer: Any, limit: int) -> None:
        self.eos_token, self.eos_token_id = tokenizer.eos_token, tokenizer.eos_token_id
        self.texts: list[str] = []
        self._expected = {
            "max_length": limit,
            "padding": False,
            "truncation": True,
            "return_tensors": "pt",
            "add_special_tokens": False,
        }

    def __call__(self, text: str, **options: Any) -> dict[str, list[list[int]]]:
        if options != self._expected:
            raise _Unexpected
        self.texts.append(text)
        return {"input_ids": [[0]], "attention_mask": [[0]]}


def _texts(dataset: Any, rows: range) -> dict[int, Sequence[str]]:
    recorder = _TextRecorder(dataset.tokenizer, dataset.max_length)
    chunk = object.__new__(type(dataset))
    columns = {name: getattr(dataset, name)[rows.start : rows.stop] for name in _COLUMNS}
    vars(chunk).update(vars(dataset), tokenizer=recorder, **columns)
    pairs: dict[int, Sequence[str]] = {}
    for at, row in enumerate(rows):
        pairs[row] = recorder.texts = []
        if not all(isinstance(columns[name][at], str) for name in _COLUMNS[:3]):
            del pairs[row]
            continue
        try:
            chunk[at]
        except Exception as error:
            raise _Unexpected from error
        if len(recorder.texts) != 2:
            raise _Unexpected
    return pairs


def _chunks(dataset: Any) -> Iterator[range]:
    from tqdm import tqdm

    size = len(dataset.chosens)
    quiet = os.environ.get("RANK", "0") != "0"
    with tqdm(
        total=size,
        desc="rlguard: comparing pairs",
        unit="pair",
        delay=_QUIET_SECONDS,
        leave=False,
        mininterval=1,
        disable=quiet,
    ) as bar:
        for start in range(0, size, _CHUNK):
            rows = range(start, min(start + _CHUNK, size))
            yield rows
            bar.update(len(rows))
