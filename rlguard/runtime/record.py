"""The run's record: a JSON Lines file for each process. docs/record.md gives the format.

Each event is one unbuffered append and takes no lock, so the file survives kill -9 and fork.
"""

import atexit
import json
import math
import os
import platform
import sys
from collections.abc import Callable
from datetime import datetime, timezone

from rlguard._version import __version__
from rlguard.runtime import log, settings

FORMAT = 1

_files: dict[tuple[int, str], str] = {}
_unwritable: set[str] = set()
_foretold: set[str | None] = set()
_behind: set["Tally"] = set()


class Tally:
    """A count that is written down each time it has grown by a factor, and at a normal exit."""

    __slots__ = ("_due", "_growth", "_write", "_written", "count")

    def __init__(self, write: Callable[[int], None], growth: float) -> None:
        self._write = write
        self._growth = growth
        self.restart()

    def restart(self) -> None:
        self.count = self._written = self._due = 0
        _behind.discard(self)

    def add(self, times: int = 1) -> None:
        self.count += times
        if self.count >= self._due:
            self._due = math.ceil(self.count * self._growth)
            _behind.add(self)
            self.settle()

    def settle(self) -> None:
        if self.count != self._written:
            self._written = self.count
            self._write(self.count)

    def write_again(self) -> None:
        self._due = 0


def begin() -> None:
    """Note the settings. A new folder also hears of each guard and finding at its next count."""
    if current_file() is not None:
        _write_start()
    else:
        _open()
    for tally in list(_behind):
        tally.write_again()


def current_file() -> str | None:
    folder = _folder()
    return _files.get((os.getpid(), folder)) if folder else None


def write(event: str, **fields: object) -> None:
    if path := current_file() or _open():
        _append(path, event, fields)


def expect_failure() -> None:
    """The user has been told that the disk is full."""
    _foretold.add(_folder())


@atexit.register
def settle() -> None:
    for tally in list(_behind):
        tally.settle()


def _folder() -> str | None:
    folder = settings.active.log_dir if settings.active else None
    return None if folder in _unwritable else folder


def _open() -> str | None:
    folder = _folder()
    if folder is None:
        return None
    # Containers share host names and process ids, hence the random part.
    name = f"rlguard-{platform.node()}-{os.getpid()}-{os.urandom(4).hex()}.jsonl"
    _files[os.getpid(), folder] = os.path.join(folder, name)
    _write_start()
    return current_file()


def _write_start() -> None:
    if active := settings.active:
        write("start", rlguard=__version__, python=sys.version.split()[0], mode=active.mode, rules=active.rules)


def _append(path: str, event: str, fields: dict[str, object]) -> None:
    rank = os.environ.get("RANK", "")
    stamp = {
        "format": FORMAT,
        "event": event,
        "time": datetime.now(timezone.utc).isoformat(timespec="milliseconds"),
        "host": platform.node(),
        "pid": os.getpid(),
        "rank": int(rank) if rank.isdecimal() else None,
    }
    line = (json.dumps(stamp | fields, default=str) + "\n").encode()
    folder = os.path.dirname(path)
    try:
        os.makedirs(folder, exist_ok=True)
        # Opened each time: events are few, and the host may close descriptors that it does not know.
        with open(path, "ab", buffering=0) as file:
            if file.write(line) < len(line):
                raise OSError("the disk is full")
    except (OSError, ValueError) as error:
        _unwritable.add(folder)
        if folder not in _foretold:
            lost = "a record" + " or evidence" * bool(settings.active and settings.active.evidence)
            log.notice(f"cannot write the record in {folder} ({error}); the guards stay on, without {lost}")
