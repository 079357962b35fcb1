"""Decides most pairs without tokenising them, where the tokenizer is a lossless byte-level BPE.

There, the tokens spell the text, each stands for at least one byte, and none spans the end of a word. So a text has at
least as many tokens as words, and at most as many as bytes. Where that decides nothing, the start that a pair's sides
share is tokenised once.
"""

import json
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from rlguard.core import signals

Pairs = dict[int, Sequence[str]]

# A word ends between a printable ASCII character and a space. GPT-2's split, and the one below of Llama 3 and Qwen,
# always end a piece there.
_TO_LAST_WORD_END = re.compile(rb".*[!-~](?= )", re.DOTALL)
_PRINTABLE_AS_A = bytes.maketrans(bytes(range(ord("!"), ord("~") + 1)), b"a" * 94)
_LLAMA_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_BYTES_PER_TOKEN = 6
"""A generous average. It only limits how much of a shared start is worth tokenising."""


class Length(NamedTuple):
    """The longer side of a pair has between `least` and `most` tokens."""

    least: int
    most: int


class ByteScreen:
    def __init__(self, unknown_bytes: bytes, normalizer: Any, can_cut: bool) -> None:
        self._unknown_bytes = unknown_bytes
        self._normalizer = normalizer
        self._can_cut = can_cut

    @classmethod
    def of(cls, tokenizer: Any) -> "ByteScreen | None":
        """Return None if the reasoning above does not hold for this tokenizer."""
        backend = getattr(tokenizer, "backend_tokenizer", None)
        if backend is None or tokenizer.truncation_side != "right" or getattr(tokenizer, "split_special_tokens", False):
            return None
        model, added = backend.model, backend.get_added_tokens_decoder().values()
        if (
            type(model).__name__ != "BPE"
            or model.dropout
            or model.continuing_subword_prefix
            or model.end_of_word_suffix
        ):
            return None
        if any(token.lstrip or token.rstrip or token.single_word for token in added):
            return None
        if not _always_one_token(tokenizer.eos_token, [token.content for token in added]):
            return None
        normalizers, steps = _steps(backend.normalizer, "normalizers"), _steps(backend.pre_tokenizer, "pretokenizers")
        if any(step["type"] != "NFC" for step in normalizers) or not _keeps_every_byte(steps):
            return None
        can_cut = _ends_pieces_at_spaces(steps) and not any(_words(token.content.encode()) for token in added)
        return cls(_unknown_bytes(model), backend.normalizer if normalizers else None, can_cut)

    def measure(self, pairs: Pairs, room: int, encode: Callable[[list[str]], Any]) -> dict[int, Length | None]:
        """Give None for a pair whose first `room` tokens agree, and leave out a pair for which that is unknown.

        The two texts of each pair must differ.
        """
        lengths: dict[int, Length | None] = {}
        starts: dict[int, tuple[str, int, Length]] = {}
        for row, texts in pairs.items():
            chosen, rejected = texts[0].encode(), texts[1].encode()
            if not (self._is_lossless(texts[0], chosen) and self._is_lossless(texts[1], rejected)):
                continue
            if chosen[:room] != rejected[:room]:
                lengths[row] = self._length(chosen, rejected)
            elif self._can_cut:
                shared = _shared_length(chosen, rejected)
                if _words(chosen[:shared]) >= room:
                    lengths[row] = None
                elif start := _TO_LAST_WORD_END.match(chosen, 0, min(shared, _BYTES_PER_TOKEN * room)):
                    end = start.end()
                    starts[row] = (start[0].decode(), shared - end, self._length(chosen[end:], rejected[end:]))
        counts = map(len, encode([start for start, _, _ in starts.values()]))
        for (row, (_, shared_bytes_after, rest)), tokens in zip(starts.items(), counts, strict=True):
            if tokens >= room:
                lengths[row] = None
            elif tokens + shared_bytes_after < room:
                lengths[row] = Length(tokens + rest.least, tokens + rest.most)
        return lengths

    def _length(self, *texts: bytes) -> Length:
        return Length(max(map(_words, texts)) if self._can_cut else 0, max(map(len, texts)))

    def _is_lossless(self, text: str, encoded: bytes) -> bool:
        if self._unknown_bytes and len(encoded.translate(None, self._unknown_bytes)) < len(encoded):
            return False
        return self._normalizer is None or text.isascii() or self._normalizer.normalize_str(text) == text


def _words(text: bytes) -> int:
    return text.translate(_PRINTABLE_AS_A).count(b"a ")


def _always_one_token(eos: str, added: list[str]) -> bool:
    """Each text ends in EOS, and only then is the last token, which gets overwritten, no part of a difference."""
    overlaps = (
        (token != eos and token.endswith(eos)) or any(token.endswith(eos[:size]) for size in range(1, len(eos)))
        for token in added
    )
    return eos in added and not any(overlaps)


def _steps(component: Any, members: str) -> list[dict[str, Any]]:
    try:
        spec = json.loads(component.__getstate__()) if component is not None else {members: []}
    except Exception as error:  # a component written in Python has no description
        signals.pass_on(error)
        return [{"type": "custom"}]
    return list(spec.get(members, [spec]))


def _keeps_every_byte(steps: list[dict[str, Any]]) -> bool:
    if not steps or steps[-1]["type"] != "ByteLevel" or steps[-1]["add_prefix_space"]:
        return False
    return all(
        step["type"] == "Digits" or (step["type"] == "Split" and step["behavior"] == "Isolated") for step in steps[:-1]
    )


def _ends_pieces_at_spaces(steps: list[dict[str, Any]]) -> bool:
    patterns = [
        step["pattern"].get("Regex", "").replace(r"\p{N}{1,3}", r"\p{N}") for step in steps if step["type"] == "Split"
    ]
    return patterns == [_LLAMA_SPLIT] or (not patterns and steps[-1]["use_regex"])


def _unknown_bytes(model: Any) -> bytes:
    """Some vocabularies lack a few bytes, and drop them from the text."""
    from tokenizers.pre_tokenizers import ByteLevel

    # A printable byte stands for itself, and the others take the code points from 256 on, in order.
    glyphs = sorted(ByteLevel.alphabet())
    printable = [ord(glyph) for glyph in glyphs if ord(glyph) < 256]
    values = printable + [byte for byte in range(256) if byte not in printable]
    return bytes(byte for byte, glyph in zip(values, glyphs, strict=True) if model.token_to_id(glyph) is None)


def _shared_length(first: bytes, second: bytes) -> int:
    size = min(len(first), len(second))
    difference = int.from_bytes(first[:size], "big") ^ int.from_bytes(second[:size], "big")
    return size - (difference.bit_length() + 7) // 8
