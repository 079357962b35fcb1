"""Reads what a processor and a model say about images."""

from typing import Any

from rlguard.adapters.transformers import _vocabulary


def placeholder(processor: Any) -> tuple[int, str] | None:
    """Return the id and the text of the token in whose place the model puts an image's features."""
    tokenizer = _vocabulary.tokenizer_in(processor)
    if tokenizer is None or tokenizer is processor:
        return None
    number, token = getattr(processor, "image_token_id", None), getattr(processor, "image_token", None)
    if number is None and token is not None:
        number = tokenizer.convert_tokens_to_ids(str(token))
    return (number, str(token or tokenizer.convert_ids_to_tokens(number))) if isinstance(number, int) else None


def counts_placeholders(model: Any) -> bool:
    """Return whether the model raises unless they are as many as its image features."""
    return any(hasattr(type(each), "get_placeholder_mask") for each in model.modules())
