"""Finds exactly the rows for which `dataset[i]` has equal ids and masks on both sides, faster than reading each.

The same pass shows for many of the other rows whether they are over the length limit.
"""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from rlguard.adapters import _callers
from rlguard.adapters.openrlhf import _own_items
from rlguard.adapters.openrlhf._byte_screen import ByteScreen, Length
from rlguard.adapters.transformers import _vocabulary
from rlguard.core import policy, signals
from rlguard.core.owned import Owned

_CHUNK = 256
_COLUMNS = ("prompts", "chosens", "rejects", "extras")
_SPOT_CHECKS = 4
_QUIET_SECONDS = 3
_REREADINGS = 16
"""A subclass that draws its negatives at random serves a pair alike only some of the time."""


class _Unexpected(Exception):
    """This release's __getitem__ does something that the fast search does not model."""


@dataclass
class Found:
    was_cut: dict[int, bool] = field(default_factory=dict)
    """It says for each identical row whether its two sides differ in what the length limit cuts off."""
    is_final: bool = True
    """It is False if a subclass's __getitem__ may serve these rows otherwise."""
    too_long: list[int] = field(default_factory=list)
    """These other rows are sure to be over the limit."""
    most_tokens: list[int] = field(default_factory=list)
    """It bounds each of the remaining rows, and has 0 for the rest. It is empty if the rows were read one by one."""

    def __iter__(self) -> Iterator[int]:
        return iter(self.was_cut)


_found_ahead: Owned[Found | None] = Owned()


def search_ahead(dataset: Any) -> Found:
    """Search now, and keep the result for the next call of `identical_rows`. The dataset must not change meanwhile."""
    _found_ahead.set(dataset, found := identical_rows(dataset))
    return found


def identical_rows(dataset: Any) -> Found:
    if found := _found_ahead.get(dataset):
        _found_ahead.set(dataset, None)
        return found
    with _vocabulary.left_as_found(dataset.tokenizer):
        if _callers.defined_in(dataset.__getitem__, "openrlhf"):
            return _search(dataset)
        if twin := _own_items.Twin.of(dataset):
            with _own_items.random_state_left_as_found():
                rows = _read_each(twin.dataset)
                steady = all(_served_identical(twin.dataset, row) for row in rows for _ in range(_REREADINGS))
            return Found(rows, steady and not twin.has_changed())
        # The user's code must not run, so only OpenRLHF's part of the work can be judged.
        stock: Any = next(cls for cls in type(dataset).__mro__ if cls.__module__.startswith("openrlhf."))
        if not _callers.defined_in(stock.__getitem__, "openrlhf"):
            return Found()
        plain = object.__new__(stock)
        vars(plain).update(vars(dataset))
        return Found(_search(plain).was_cut, is_final=False)


def _search(dataset: Any) -> Found:
    try:
        return _search_in_batches(dataset)
    except _Unexpected as error:
        signals.pass_on(error)
        return Found(_read_each(dataset))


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


def _search_in_batches(dataset: Any) -> Found:
    tokenizer, limit = dataset.tokenizer, dataset.max_length
    kept = slice(-limit, None) if tokenizer.truncation_side == "left" else slice(limit)

    def encode(texts: list[str]) -> Any:
        """Keep one token more than the dataset does, which shows whether a text is over the limit."""
        options = {"truncation": True, "add_special_tokens": False, "return_attention_mask": False}
        return tokenizer(texts, max_length=limit + 1, **options)["input_ids"] if texts else []

    screen, found = ByteScreen.of(tokenizer), Found(most_tokens=[0] * len(dataset.chosens))
    for rows in _chunks(dataset):
        pairs = _texts(dataset, rows)
        unequal = {row: pair for row, pair in pairs.items() if pair[0] != pair[1]}
        lengths = screen.measure(unequal, limit - 1, encode) if screen else {}
        if policy.is_collecting():  # each row that may be too long will be tokenised, which is quicker in a batch
            lengths = {row: each for row, each in lengths.items() if not each or not each.least <= limit < each.most}
        unsure = [row for row in unequal if row not in lengths]
        ids = encode([text for row in unsure for text in pairs[row]])
        short: set[int] = set()
        for row, chosen, rejected in zip(unsure, ids[::2], ids[1::2], strict=True):
            longer = max(len(chosen), len(rejected))
            # The last token kept is overwritten with EOS.
            lengths[row] = None if chosen[kept][:-1] == rejected[kept][:-1] else Length(longer, longer)
            if longer < limit:
                short.add(row)
        for row in pairs:
            if (length := lengths.get(row)) is None:
                found.was_cut[row] = row in unequal and row not in short
            elif length.least > limit:
                found.too_long.append(row)
            else:
                found.most_tokens[row] = length.most

    # A fork may treat the ids differently after tokenising them.
    for row in [*list(found)[:_SPOT_CHECKS], *range(min(_SPOT_CHECKS, len(dataset.chosens)))]:
        if _served_identical(dataset, row) != (row in found.was_cut):
            raise _Unexpected
    return found


class _TextRecorder:
    """It stands in for the tokenizer, so that the dataset's own __getitem__ builds the texts."""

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
