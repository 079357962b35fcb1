"""Writes one process's lines into a record file, and again until they are all there."""

import os
import threading
from collections import deque

from rlguard.core import signals

GAP_SUFFIX = ".gap"
"""An empty file with this ending says that a process has lines which its record lacks. A full disk still takes one."""
LAUNCHERS_FOLDER = "_RLGUARD_LAUNCHER"
"""Private. `rlguard run` sets it to a folder on its machine. That is a second place for those files, in case the log
folder itself is away. Each run also leaves a link to its position there."""
KEPT_LINES = 20_000
"""So many can wait for the disk, and so many can be written again if the file is lost."""


class RecordFile:
    """It only appends and locks no file, so it survives kill -9. A line that is written twice does no harm."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._waiting: list[bytes] = []
        self._written: deque[bytes] = deque(maxlen=KEPT_LINES)
        self._size = 0
        """The file's, after the last write."""
        self._is_marked = self._has_lost_lines = False
        self._lock = threading.RLock()

    def write(self, *lines: bytes) -> None:
        """Add these and any earlier lines that the file lacks. If that raises, a marker tells of the gap meanwhile."""
        with self._lock:
            self._waiting += lines
            self._has_lost_lines |= len(self._waiting) > KEPT_LINES
            del self._waiting[KEPT_LINES:]
            try:
                self._append()
            except (OSError, ValueError):
                self._mark(has_gap=True)
                raise
            if self._is_marked or self._has_lost_lines:
                self._mark(self._has_lost_lines)

    @property
    def is_behind(self) -> bool:
        return bool(self._waiting) or self._is_marked

    def _append(self) -> None:
        os.makedirs(os.path.dirname(self.path), exist_ok=True)
        # Opened each time: events are few, and the host may close descriptors that it does not know.
        with open(self.path, "ab", buffering=0) as file:
            is_replaced = file.tell() < self._size  # the folder was emptied, or another has taken its place
            self._has_lost_lines |= is_replaced and len(self._written) == KEPT_LINES
            new = self._waiting.copy()
            data = b"".join([*self._written, *new] if is_replaced else new)
            if (done := file.write(data)) < len(data):
                file.truncate(file.tell() - done)
                raise OSError("the disk is full")
            self._size = file.tell()
            self._written += new
            del self._waiting[: len(new)]

    def _mark(self, has_gap: bool) -> None:
        self._is_marked = has_gap
        name = f"{os.path.basename(self.path)}.{os.getpid()}{GAP_SUFFIX}"
        for folder in filter(None, (os.path.dirname(self.path), os.environ.get(LAUNCHERS_FOLDER))):
            with signals.suppress(OSError, ValueError):
                if has_gap:
                    open(os.path.join(folder, name), "ab").close()
                else:
                    os.remove(os.path.join(folder, name))
