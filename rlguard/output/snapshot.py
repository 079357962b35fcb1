"""A Snapshot is a run's state in one process. It stands in the record when the run begins and when it ends.

In between it lies in a small file of its own, which is overwritten. That file outlasts kill -9, and never grows.
"""

import dataclasses
import json
import os
import typing
from collections.abc import Mapping
from typing import Any

from rlguard.core import signals

SUFFIX = ".position"
_HEAD, _SIZE = 512, 8192
"""Bytes. The first line is written at each change of phase, and the second every few seconds."""


@dataclasses.dataclass
class Snapshot:
    id: str
    host: str
    pid: int
    began: float
    seen: float
    """When the process last showed that it is alive. All times are those of time.time()."""
    process: str = ""
    job: str = ""
    rank: int | None = None
    ranks: int = 1
    role: str = ""
    """Empty for a process that runs the training loop."""
    is_training: bool = False
    """False for a worker, and for a save or an evaluation outside the training."""
    trainer: str = ""
    notes_its_exit: bool = False
    """False for a process that is killed, or skips its exit handlers, also when all goes well."""

    step: int | None = None
    steps: int | None = None
    phase: str = ""
    moved: float = 0.0
    limit: float = 0.0
    usual: float | None = None
    waits_at: str = ""
    host_peak: int | None = None
    gpu_peak: int | None = None
    checkpoint: str | None = None
    """None where saves are out of sight, and empty while there has been none."""
    checkpoint_step: int = 0
    time_by_phase: dict[str, float] | None = None

    is_stalled: bool = False
    is_awaited: bool = False
    """The stall was found to be this rank's, so the others only wait for it."""
    thread: int = 0
    stack_signal: int = 0
    stack_descriptor: int = 0

    outcome: str = ""
    """It is "finished", "stopped", "crashed", "killed", or "unwatched" if rlguard was switched off first."""
    rule: str = ""
    exception: str = ""
    signal: str = ""
    place: str = ""
    is_secondary: bool = False
    """The exception follows from the failure of another process."""
    failed: float = 0.0

    @classmethod
    def parse(cls, fields: Mapping[str, Any]) -> "Snapshot":
        """Raise TypeError for fields of another type. Those that this release does not know are left out."""
        known = {name: value for name, value in fields.items() if name in _TYPES}
        for name, value in known.items():
            if type(value) not in _TYPES[name] or (type(value) in (int, float) and not -(2**64) < value < 2**64):
                raise TypeError(name)
        if not all(0 <= seconds < 2**64 for seconds in (known.get("time_by_phase") or {}).values()):
            raise TypeError("time_by_phase")
        return cls(**known)


_TYPES = {field.name: {*(typing.get_args(field.type) or [field.type])} for field in dataclasses.fields(Snapshot)}
_TYPES = {name: {typing.get_origin(each) or each for each in kinds} for name, kinds in _TYPES.items()}
_TYPES = {name: kinds | {int} if float in kinds else kinds for name, kinds in _TYPES.items()}


def read(path: str) -> Snapshot:
    """Raise OSError, ValueError or TypeError for a file that is not one of these."""
    with open(path, "rb") as file:
        head, rest = json.loads(file.read(_HEAD)), json.loads(file.read(_SIZE))
    # A worker's exception is kept only until the worker moves on.
    has_moved_on = rest["role"] and head["moved"] > rest["failed"]
    return Snapshot.parse(rest | head | ({"outcome": ""} if has_moved_on else {}))


class PositionFile:
    """A write that fails is left out, because the next one replaces it. A mapped file would end the run instead."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._descriptor = self._inode = -1
        self._head = b"{}".ljust(_HEAD - 1) + b"\n"
        self._phases: dict[str, bytes] = {}

    def write_position(self, step: int | None, phase: str, moved: float, limit: float) -> None:
        if (name := self._phases.get(phase)) is None:
            self._phases = dict(list(self._phases.items())[-100:])
            name = self._phases[phase] = json.dumps(phase[:60], ensure_ascii=False).encode(errors="replace")
        number = b"null" if step is None else b"%d" % step
        line = b'{"step": %s, "phase": %s, "moved": %.4f, "limit": %.2f}' % (number, name, moved, limit)
        self._head = line.ljust(_HEAD - 1) + b"\n"
        try:
            os.pwrite(self._descriptor, self._head, 0)
        except OSError as error:
            signals.pass_on(error)

    def write(self, snapshot: Snapshot) -> None:
        """This also makes the file, at first and after its folder has been away."""
        line = json.dumps(vars(snapshot)).encode()
        with signals.suppress(OSError, ValueError):
            if not self._is_in_place():
                self._open()
            if len(line) < _SIZE - _HEAD:
                os.pwrite(self._descriptor, line.ljust(_SIZE - _HEAD - 1) + b"\n", _HEAD)

    def close(self, *, keep: bool) -> None:
        self._close_descriptor()
        if not keep:
            with signals.suppress(OSError, ValueError):
                os.remove(self.path)

    def _open(self) -> None:
        self._close_descriptor()
        descriptor = os.open(self.path, os.O_WRONLY | os.O_CREAT, 0o666)
        self._inode, self._descriptor = os.fstat(descriptor).st_ino, descriptor
        os.pwrite(descriptor, self._head, 0)

    def _is_in_place(self) -> bool:
        with signals.suppress(OSError):
            return os.stat(self.path).st_ino == os.fstat(self._descriptor).st_ino == self._inode
        return False

    def _close_descriptor(self) -> None:
        """The program may have closed it, and opened a file of its own under that number."""
        descriptor, self._descriptor = self._descriptor, -1
        with signals.suppress(OSError):
            if os.fstat(descriptor).st_ino == self._inode:
                os.close(descriptor)
