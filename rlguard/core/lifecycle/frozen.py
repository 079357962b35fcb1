"""Gets the stacks of a process in which one thread holds the GIL, so that no Python code can run.

faulthandler writes them from a signal handler. That takes a real-time signal which nothing else uses, and leaves the
user's own `faulthandler.enable` and `dump_traceback_later` as they are.
"""

import faulthandler
import functools
import os
import re
import signal
import sys
import time

from rlguard.core import signals
from rlguard.core.lifecycle import processes
from rlguard.core.lifecycle.stacks import Stack

_FILE_NAME = "rlguard-stacks"
_THREAD = re.compile(r"^(?:Current t|T)hread 0x([0-9a-f]+).*\n((?:  .*\n)*)", re.M)
_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.M)
_PAUSE, _MOST_PAUSES = 0.02, 25
_MOST_CHILDREN = 32


def handle() -> tuple[int, int] | None:
    """Return the signal that makes this process write its stacks, and the descriptor to which they go."""
    found = _register(os.getpid())
    return found if found and signal.getsignal(found[0]) is signal.SIG_DFL else None  # or the user has taken it since


def stacks_of(process: str, number: int, descriptor: int) -> dict[int, Stack]:
    """Return them by thread, for a process on this machine that has given that `handle`."""
    pid = processes.local_pid(process)
    if not (pid and processes.is_alive(process) and number in processes.signal_numbers(pid, "SigCgt")):
        return {}
    path, text = f"/proc/{pid}/fd/{descriptor}", ""
    with signals.suppress(OSError):
        if _FILE_NAME in os.readlink(path) and not processes.is_suspended(pid):
            with open(path, errors="replace") as file:
                file.seek(0, os.SEEK_END)
                os.kill(pid, number)
                for _ in range(_MOST_PAUSES):  # until it has written something, and then no more
                    time.sleep(_PAUSE)
                    text += (more := file.read())
                    if text and not more:
                        break
    return {
        int(thread, 16): tuple((file, int(line), name) for file, line, name in reversed(_FRAME.findall(frames)))
        for thread, frames in _THREAD.findall(text)
    }


def stacks_of_children(number: int, descriptor: int) -> list[Stack]:
    """Return those of this process's forked children, such as a loader's workers. They have inherited its `handle`."""
    children = processes.descendants(os.getpid())[:_MOST_CHILDREN]
    return [stack for pid in children for stack in stacks_of(processes.identity(pid), number, descriptor).values()]


@functools.cache
def _register(pid: int) -> tuple[int, int] | None:
    if sys.platform != "linux" or not processes.identity(pid):
        return None
    taken = processes.signal_numbers(pid, "SigCgt", "SigIgn", "SigBlk")
    # Programs take them from either end of the range.
    free = sorted(set(range(signal.SIGRTMIN + 12, signal.SIGRTMAX - 8)) - taken)
    with signals.suppress(OSError, IndexError, AttributeError):  # some builds of Python have no memfd_create
        number, descriptor = free[-1], os.memfd_create(_FILE_NAME)
        faulthandler.register(number, descriptor)
        return number, descriptor
    return None
