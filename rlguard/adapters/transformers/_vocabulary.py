"""Reads what a tokenizer and a model say about their tokens."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from typing import Any


def tokenizer_in(processor: Any) -> Any:
    """Return the processor's tokenizer, or None if it has none."""
    tokenizer = processor if hasattr(processor, "added_tokens_decoder") else getattr(processor, "tokenizer", None)
    return tokenizer if hasattr(tokenizer, "added_tokens_decoder") else None


def fields(processor: Any, generation_config: Any = None) -> dict[str, Any]:
    """Return the tokenizer's fields of a Tokens. The stop tokens are known only with a generation config."""
    if (tokenizer := tokenizer_in(processor)) is None:
        return {}
    return {
        "tokenizer": tokenizer,
        "special_tokens": lambda: special_tokens(tokenizer),
        "bos_id": tokenizer.bos_token_id,
        "eos_id": tokenizer.eos_token_id,
        "pad_id": tokenizer.pad_token_id,
        "adds_bos": lambda: _adds_bos(tokenizer),
        "chat_template": str(getattr(processor, "chat_template", None) or tokenizer.chat_template or ""),
        "stop_ids": None if generation_config is None else stop_ids(tokenizer, generation_config),
    }


def special_tokens(tokenizer: Any) -> dict[int, str]:
    return {number: token.content for number, token in tokenizer.added_tokens_decoder.items()}


def stop_ids(tokenizer: Any, generation_config: Any) -> list[int]:
    return list(dict.fromkeys([*ends_of(tokenizer), *ends_of(generation_config)]))


def ends_of(config: Any) -> list[int]:
    ends = getattr(config, "eos_token_id", None)
    return [] if ends is None else [ends] if isinstance(ends, int) else list(ends)


def encode(tokenizer: Any, text: str) -> list[int]:
    with left_as_found(tokenizer):
        return list(tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])


def decode(tokenizer: Any, ids: Sequence[int]) -> str:
    """An id that the tokenizer lacks is `unknown-token`'s business."""
    ordinary, added = range(tokenizer.vocab_size), tokenizer.added_tokens_decoder  # len() builds the whole vocabulary
    known = [each for each in map(int, ids) if each in ordinary or each in added]
    return str(tokenizer.decode(known, clean_up_tokenization_spaces=False))


@contextlib.contextmanager
def left_as_found(tokenizer: Any) -> Iterator[None]:
    """Its truncation setting is saved with the model, and having used threads makes it warn at every fork."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    truncation, padding = (backend.truncation, backend.padding) if backend else (None, None)
    unset = "TOKENIZERS_PARALLELISM" not in os.environ
    if unset:
        os.environ["TOKENIZERS_PARALLELISM"] = "false"
    try:
        yield
    finally:
        if unset:
            del os.environ["TOKENIZERS_PARALLELISM"]
        if backend:
            backend.enable_truncation(**truncation) if truncation else backend.no_truncation()
            backend.enable_padding(**padding) if padding else backend.no_padding()


def _adds_bos(tokenizer: Any) -> bool:
    with left_as_found(tokenizer):
        return bool(tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id)
