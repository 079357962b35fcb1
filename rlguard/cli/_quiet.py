"""Keeps the frameworks' chatter out of a command's output."""

import contextlib
import functools
import logging
import os
import sys
import warnings
from collections.abc import Iterator
from typing import TextIO


@contextlib.contextmanager
def silenced() -> Iterator[TextIO]:
    """Yields the real stderr. Descriptors are redirected, as native code and early handlers bypass sys.stdout."""
    saved = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    with contextlib.ExitStack() as undo:
        undo.callback(os.close, saved[1])
        stderr = undo.enter_context(open(saved[2], "w"))
        undo.callback(_redirect, saved)
        _redirect(dict.fromkeys(saved, _sink().fileno()))
        undo.enter_context(contextlib.redirect_stdout(_sink()))
        undo.enter_context(contextlib.redirect_stderr(_sink()))
        undo.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        undo.callback(logging.disable, logging.NOTSET)
        logging.disable(logging.CRITICAL)
        yield stderr


@functools.cache
def _sink() -> TextIO:
    """Return a file that swallows text. It is never closed, because log handlers keep it."""
    return open(os.devnull, "w", errors="replace")


def _redirect(sources: dict[int, int]) -> None:
    sys.stdout.flush()
    sys.stderr.flush()
    for descriptor, source in sources.items():
        os.dup2(source, descriptor)
