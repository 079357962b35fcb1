"""Starts a command, and ends it together with every process that it has started."""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from rlguard.core.errors import InputError

_PR_SET_CHILD_SUBREAPER = 36


@contextlib.contextmanager
def running(command: Sequence[str], variables: Mapping[str, str], stdout: int) -> Iterator[subprocess.Popen[bytes]]:
    """They are killed, as many scripts save a checkpoint on SIGTERM."""
    with contextlib.ExitStack() as undo:
        for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
            if signal.getsignal(number) is not signal.SIG_IGN:
                undo.callback(signal.signal, number, signal.signal(number, lambda got, _: sys.exit(128 + got)))
        _adopt_orphans(True)
        undo.callback(_adopt_orphans, False)
        earlier = _descendants(set())
        try:
            child = subprocess.Popen(command, env=variables, stdout=stdout, start_new_session=True)
        except OSError as error:
            raise InputError(f"cannot run {command[0]}: {error.strerror}") from None
        undo.callback(_end, child, earlier)
        yield child


def _adopt_orphans(adopt: bool) -> None:
    """torchrun and Ray give their workers groups of their own, and a daemon leaves its parent."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, int(adopt), 0, 0, 0)


def _end(child: subprocess.Popen[bytes], earlier: set[int]) -> None:
    # All are halted first, so that none sees another die and restarts it.
    halted: set[int] = set()
    while found := _descendants(earlier) - halted:
        _send(found, signal.SIGSTOP)
        halted |= found
    _send({-child.pid, *halted}, signal.SIGKILL)
    child.wait()
    deadline = time.monotonic() + 30
    while (left := _descendants(earlier)) and time.monotonic() < deadline:
        for pid in left:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(pid, os.WNOHANG)
        time.sleep(0.02)


def _send(pids: set[int], number: int) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)


def _descendants(spared: set[int]) -> set[int]:
    """Return those of this process, without the spared ones and theirs. Without /proc, none is known."""
    children: dict[int, list[int]] = {}
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError, IndexError):
            children.setdefault(int(stat.read_bytes().rpartition(b")")[2].split()[1]), []).append(int(stat.parent.name))
    family = [os.getpid()]
    for pid in family:
        family += (each for each in children.get(pid, ()) if each not in spared)
    return set(family[1:])
