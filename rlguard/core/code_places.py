"""Tells the user's own code from that of libraries, by its path, and names a place in either."""

import os
import re
import sys
import sysconfig
from collections.abc import Sequence

from rlguard import supported

Frame = tuple[str, int, str]
"""A file's path, a line and a function."""
_OWN_FOLDER = os.path.dirname(os.path.dirname(os.path.abspath(__file__))) + os.sep
_STANDARD = os.path.dirname(os.__file__) + os.sep
_INSTALLED = re.compile(r"^.*[/\\](site|dist)-packages[/\\]")


def telling(frames: Sequence[Frame]) -> list[Frame]:
    """Leave out rlguard's own frames, and those of Python's modules and of compiled ones."""
    return [frame for frame in frames if not frame[0].startswith(_OWN_FOLDER) and not _is_plumbing(frame[0])]


def is_users(path: str) -> bool:
    return not (path.startswith(_OWN_FOLDER) or _is_plumbing(path) or _library_folder(path))


def name(frame: Frame) -> str:
    path, line, function = frame
    folder = _library_folder(path)
    return f"{path.removeprefix(folder) if folder else os.path.basename(path)}:{line} in {function}"


def _library_folder(path: str) -> str:
    """A framework is often installed from a checkout, and a tool's command is a script that pip has written."""
    if found := _INSTALLED.match(path):
        return found[0]
    if os.path.dirname(path) == sysconfig.get_path("scripts"):
        return os.path.dirname(path) + os.sep
    modules = (vars(module) for package in supported.LIBRARIES if (module := sys.modules.get(package)))
    homes = (str(folder) for module in modules for folder in module.get("__path__", ()))
    return next((os.path.dirname(home) + os.sep for home in homes if path.startswith(home + os.sep)), "")


def _is_plumbing(path: str) -> bool:
    is_standard = path.startswith((_STANDARD, "<frozen ")) and not _INSTALLED.match(path)
    return is_standard or path.endswith((".pyx", ".pxi")) or bool(re.search(supported.WORKER_LOOPS, path))
