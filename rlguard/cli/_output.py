"""Writes to a terminal, a pipe or a file that may be closed or full."""

import contextlib
import os
import sys
from typing import TextIO

from rlguard.output.log import printable


def remark(*lines: str) -> None:
    """Print on stderr. If that fails, there is nowhere left to say so."""
    try:
        if sys.stderr is not None:
            print("\n".join(map(printable, lines)), file=sys.stderr, flush=True)
    except OSError:
        discard(sys.stderr)


def discard(stream: TextIO) -> None:
    """Or Python would try the write again at exit, and change the exit code."""
    with contextlib.suppress(OSError, ValueError), open(os.devnull, "w") as sink:
        os.dup2(sink.fileno(), stream.fileno())
