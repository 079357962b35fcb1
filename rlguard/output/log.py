"""Prints through the `rlguard` logger, which reaches stderr whatever the host did to logging."""

import importlib
import logging
import os
import sys
import traceback
from typing import Any

from rlguard.core import once, signals
from rlguard.core.channel import Channel

logger = logging.getLogger("rlguard")

_notices: list[str] = []


class _StderrUnlessHandled(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        others = [handler for handler in logger.handlers if handler is not self]
        inherited = logging.root.handlers if logger.propagate else []
        printed = any(record.levelno >= handler.level and _writes_to_stderr(handler) for handler in inherited)
        if not others and not printed:
            logging.StreamHandler().emit(record)


def _writes_to_stderr(handler: logging.Handler) -> bool:
    """Hydra logs to stdout, which in a terminal or after 2>&1 is the same file."""
    stream: Any = getattr(handler, "stream", None)
    try:
        return stream is sys.stderr or os.path.sameopenfile(stream.fileno(), sys.stderr.fileno())
    except (AttributeError, OSError, ValueError) as error:
        signals.pass_on(error)
        return False


logger.addHandler(_StderrUnlessHandled())
if logger.level == logging.NOTSET:
    logger.setLevel(logging.WARNING)  # or a quiet root logger would hide every finding


def emit(level: int, message: str) -> None:
    logger.disabled = False  # logging.config.dictConfig disables existing loggers by default, and Hydra calls it
    logger.log(level, "%s", message)


def notice(text: str, channel: Channel | None = None, *, about: str = "") -> None:
    """Warn about rlguard itself, once for each text or for each thing that it is `about`.

    With a channel, only one of the job's processes says it.
    """
    if not once.IN_THIS_PROCESS.is_new(about or text):
        return
    _notices.append(text)
    with signals.suppress(Exception):  # twice is better than never
        if channel and not channel.is_first_in_the_job(text):
            return
    emit(logging.WARNING, f"rlguard: {printable(text)}")


def notices() -> list[str]:
    return _notices.copy()


def forget_notices() -> None:
    _notices.clear()
    once.IN_THIS_PROCESS.forget()


def printable(line: str) -> str:
    """Escape control characters, so that a name from a user's file cannot drive the terminal."""
    return line if line.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in line)


def describe_bug(error: BaseException) -> str:
    """Give only the error's type and place, because its text may quote training data."""
    if isinstance(error, ImportError) and error.name:
        return f"cannot import {error.name}"
    package = os.path.dirname(os.path.dirname(__file__))
    frames = traceback.extract_tb(error.__traceback__)
    last = ([frame for frame in frames if frame.filename.startswith(package)] or frames)[-1]
    return f"{type(error).__name__} at {os.path.basename(last.filename)}:{last.lineno}, a bug in rlguard"


def users_place(error: BaseException) -> str:
    """Return where an exception arose in the user's file that rlguard called or imported."""
    machinery = ("<frozen ", os.path.dirname(importlib.__file__), os.path.dirname(os.path.dirname(__file__)) + os.sep)
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(machinery)]
    own = [frame for frame in frames if frame.filename == frames[0].filename]
    return f"{os.path.basename(own[-1].filename)}:{own[-1].lineno}" if own else ""
