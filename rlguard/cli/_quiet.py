"""Keeps the frameworks' chatter out of a command's output."""

import contextlib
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
    logging.disable(logging.CRITICAL)
    with open(os.devnull, "w") as sink, open(saved[2], "w", closefd=False) as stderr, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            _redirect(dict.fromkeys(saved, sink.fileno()))
            yield stderr
        finally:
            _redirect(saved)
            logging.disable(logging.NOTSET)
    for copy in saved.values():
        os.close(copy)


def _redirect(sources: dict[int, int]) -> None:
    sys.stdout.flush()
    sys.stderr.flush()
    for descriptor, source in sources.items():
        os.dup2(source, descriptor)
