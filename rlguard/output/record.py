"""Writes the run's record, a JSON Lines file for each process. docs/record.md gives the format."""

import atexit
import json
import math
import os
import platform
import sys
import zlib
from collections.abc import Callable, Sequence
from datetime import datetime, timezone

from rlguard._version import __version__
from rlguard.core import settings, signals
from rlguard.core.lifecycle import ending, processes
from rlguard.output import log
from rlguard.output.record_file import RecordFile

FORMAT = 1

_files: dict[tuple[int, str], RecordFile] = {}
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
    elif "--multiprocessing-fork" not in sys.orig_argv:  # a spawned worker does not know its parent yet
        _open()
    for tally in list(_behind):
        tally.write_again()


def current_file() -> str | None:
    file = _current()
    return file.path if file else None


def write(event: str, **fields: object) -> None:
    if file := _current() or _open():
        _append(file, _line(event, fields))


def failure(what: str, reason: str, rules: Sequence[str] = ()) -> None:
    """Note that a rule, a plug-in or a rank does not do its work, so that the job's verdict is not `clean`."""
    write("guard", id=what, target=what, rules=rules, state="failed", reason=reason, calls=0)


def is_complete() -> bool:
    """Return whether all that this process has had to say is in its file."""
    return (file := _current()) is not None and not file.is_behind


def is_a_child_worker() -> bool:
    """Return whether `multiprocessing` has started this process."""
    module = sys.modules.get("multiprocessing.process")
    return bool(module and (module.parent_process() or getattr(module.current_process(), "_inheriting", False)))


def leave() -> None:
    """Write the last lines, as the process ends or rlguard is switched off."""
    settle()
    if _current() is not None:
        write("exit", **ending.of_this_process())


def settle() -> None:
    for tally in list(_behind):
        tally.settle()
    for (pid, _), file in list(_files.items()):
        if pid == os.getpid() and file.is_behind:
            _append(file)


atexit.register(leave)


def _folder() -> str | None:
    return settings.active.log_dir if settings.active else None


def _current() -> RecordFile | None:
    place = _folder()
    return _files.get((os.getpid(), place)) if place else None


def _open() -> RecordFile | None:
    if (place := _folder()) is None:
        return None
    _files[os.getpid(), place] = RecordFile(os.path.join(place, f"rlguard-{platform.node()}-{_writer()}.jsonl"))
    _write_start()
    return _current()


def _writer() -> str:
    """Containers share host names and process ids, hence the random part.

    A loader starts new workers for each epoch, so the workers of one parent share a file. They inherit its random key.
    """
    if is_a_child_worker():
        key = sys.modules["multiprocessing.process"].current_process().authkey
        return f"{os.getppid()}-{zlib.crc32(key):08x}-workers"
    return f"{os.getpid()}-{os.urandom(4).hex()}"


def _write_start() -> None:
    if active := settings.active:
        versions = {"rlguard": __version__, "python": sys.version.split()[0]}
        write("start", **versions, mode=active.mode, rules=active.rules, process=processes.identity(os.getpid()))


def _line(event: str, fields: dict[str, object]) -> bytes:
    rank = os.environ.get("RANK", "")
    stamp = {
        "format": FORMAT,
        "event": event,
        "time": datetime.now(timezone.utc).isoformat(timespec="milliseconds"),
        "host": platform.node(),
        "pid": os.getpid(),
        "rank": int(rank) if rank.isdecimal() else None,
    }
    return (json.dumps(stamp | fields, default=str) + "\n").encode()


def _append(file: RecordFile, *lines: bytes) -> None:
    try:
        file.write(*lines)
    except (OSError, ValueError) as error:
        signals.pass_on(error)
        place = os.path.dirname(file.path)
        also = ", but evidence will be missing" if settings.active and settings.active.evidence else ""
        log.notice(f"cannot write the record in {place} ({error}); the guards stay on and try again{also}", about=place)
