"""Gives an exception's type and place, without its text, which may quote training data."""

import os
import re
import sysconfig
import traceback
from collections.abc import Mapping, Sequence
from types import MappingProxyType

from rlguard.rules.rewards.failed_rollout import INSTALLED

Frame = tuple[str, object, str]
_FRAME = re.compile(r'^  File "(.+)", line (\d+), in (\S+)$', re.M)
_OWN_FOLDER = os.path.dirname(os.path.dirname(os.path.abspath(__file__))) + os.sep


def origin(error: BaseException) -> BaseException:
    """Ray hands on a worker's exception inside one of its own."""
    while any(cls.__name__ == "RayTaskError" for cls in type(error).__mro__):
        error = vars(error)["cause"]
    return error


def describe(error: BaseException, threads: Mapping[str, str] = MappingProxyType({})) -> str:
    """The place is the deepest one in the user's own code, if there is any.

    asyncio drops the traceback of a TimeoutError from a thread or an actor. `threads` says what a function waits for.
    """
    kind = type(origin(error)).__name__
    here = [(frame.filename, frame.lineno, frame.name) for frame in traceback.extract_tb(error.__traceback__)]
    frames = _telling(_remote_frames(error)) or _telling(here)
    if not frames:
        return kind
    if kind == "TimeoutError" and frames[-1][2] in threads:
        return f"{kind} in {threads[frames[-1][2]]}"
    path, line, function = ([frame for frame in frames if not _is_installed(frame[0])] or frames)[-1]
    return f"{kind} at {os.path.basename(path)}:{line} in {function}" + (INSTALLED if _is_installed(path) else "")


def _remote_frames(error: BaseException) -> list[Frame]:
    """Only the text of a worker's traceback comes along, and that ends with the exception's own text."""
    if (cause := origin(error)) is error:
        return []
    stack = str(error)
    return _FRAME.findall((str(cause) and stack.rpartition(str(cause))[0]) or stack)


def _telling(frames: Sequence[Frame]) -> list[Frame]:
    return [frame for frame in frames if not frame[0].startswith(_OWN_FOLDER) and not _is_plumbing(frame[0])]


def _is_installed(path: str) -> bool:
    return "site-packages" in path or "dist-packages" in path


def _is_plumbing(path: str) -> bool:
    """Python's own modules, and compiled ones such as Ray's."""
    standard = path.startswith(sysconfig.get_path("stdlib")) and not _is_installed(path)
    return standard or path.endswith((".pyx", ".pxi"))
