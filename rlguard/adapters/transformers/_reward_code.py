"""Finds the special tokens that a reward function's code names. The function is read, and never called."""

import functools
import re
from collections.abc import Iterator
from types import CodeType, FunctionType, MethodType
from typing import Any

from rlguard.patch import wrappers

_DEPTH = 3
_CLEANING = {"replace", "strip", "lstrip", "rstrip", "removeprefix", "removesuffix", "sub"}
"""Code that calls one of these may name a token only to get rid of it."""


def special_tokens(function: Any, tokenizer: Any) -> dict[int, str]:
    """Return the special tokens that the function names, by id, without those that only end a text."""
    tokenizer = getattr(tokenizer, "tokenizer", tokenizer)
    ending = {getattr(tokenizer, f"{name}_token", None) for name in ("eos", "pad")}
    added = getattr(tokenizer, "added_tokens_decoder", {})
    texts = set(_texts(function, _DEPTH))
    texts |= {text.replace("\\", "") for text in texts}  # in a pattern
    return {
        number: token.content
        for number, token in added.items()
        if token.special and token.content not in ending and any(token.content in text for text in texts)
    }


def _texts(value: Any, depth: int) -> Iterator[str]:
    kind = type(value)
    if kind in (str, re.Pattern):
        yield str(getattr(value, "pattern", value))
    elif kind is functools.partial:
        yield from (text for part in (value.func, *value.args) for text in _texts(part, depth))
    elif kind in (FunctionType, MethodType) and depth:
        function = wrappers.of(value)[-1]
        if type(function) is FunctionType:
            yield from _texts_in(function.__code__, function, depth)


def _texts_in(code: CodeType, function: FunctionType, depth: int) -> Iterator[str]:
    cleans = not _CLEANING.isdisjoint(code.co_names)
    named = [function.__globals__.get(name) for name in code.co_names]
    for value in (*code.co_consts, *named):
        if type(value) is CodeType:
            yield from _texts_in(value, function, depth)
        elif type(value) is FunctionType:
            yield from _texts(value, depth - 1) if value.__globals__ is function.__globals__ else ()
        elif type(value) in (str, re.Pattern) and not cleans and value is not function.__doc__:
            yield from _texts(value, depth)
