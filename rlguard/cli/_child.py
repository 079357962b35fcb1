"""Runs the command of `rlguard run`, so that it gets each signal once, as it would by itself.

The command stays in this process group, which leaves SIGKILL, Ctrl-Z and the terminal as they are. A signal that was
sent to this process alone is passed on. One that was sent to the whole group or job has reached the command already.
"""

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from rlguard.cli._output import remark

_PASSED_ON = ("SIGINT", "SIGQUIT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")
_SENDERS_TIME = 0.1
"""Seconds in which a scheduler that signals a job's processes one by one is taken to reach them all."""
_WITNESS = """
import signal, sys
for line in sys.stdin:
    waiting = {int(line)} & signal.sigpending()
    print(int(signal.sigwait(waiting)) if waiting else 0, flush=True)
"""


class Exit(NamedTuple):
    pid: int
    returncode: int
    """It is minus the signal's number if one has killed the command."""
    received: list[int]
    """The signals that were sent to the job from outside."""

    @property
    def code(self) -> int:
        """The exit code as a shell gives it."""
        return self.returncode if self.returncode >= 0 else 128 - self.returncode


def run(command: Sequence[str], variables: Mapping[str, str]) -> Exit:
    numbers = [getattr(signal, name) for name in _PASSED_ON if hasattr(signal, name)]
    numbers = [each for each in numbers if signal.getsignal(each) is not signal.SIG_IGN]  # nohup's choice stands
    received: set[int] = set()
    earlier: dict[int, None] = {}
    with contextlib.ExitStack() as undo:
        for number in numbers:
            undo.callback(signal.signal, number, signal.signal(number, lambda got, _: received.add(got)))
        try:
            child = subprocess.Popen(command, env=variables, close_fds=False)
        except OSError as error:
            remark(f"rlguard run: cannot run {command[0]}: {error.strerror}")
            raise SystemExit(127 if isinstance(error, FileNotFoundError) else 126) from None
        # It starts after the command, so whatever reaches it has reached the command too.
        was_sent_to_all = undo.enter_context(_witness(numbers, command))
        while child.returncode is None:
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(_SENDERS_TIME)
            for number in list(received) if child.returncode is None else ():
                time.sleep(_SENDERS_TIME)
                received.discard(number)
                earlier[number] = None
                if not (was_sent_to_all(number) and _is_in_this_group(child)):
                    child.send_signal(number)
    return Exit(child.pid, child.returncode, [*earlier, *received])


@contextlib.contextmanager
def _witness(numbers: Sequence[int], command: Sequence[str]) -> Iterator[Callable[[int], bool]]:
    """A signal does not show to whom it was sent. So an idle process beside the command says whether it got it too."""
    if os.name != "posix":  # there a console's signals go to all its processes
        yield lambda _: True
        return
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)  # it inherits this, and signals wait for its answer
    try:
        # With the command's words, `pkill -f` finds either both or neither.
        words = [sys.executable, "-I", "-S", "-c", _WITNESS, *command]
        witness = subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
    except OSError:  # the command is under way, and a signal twice is better than never
        witness = None
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def has_got(number: int) -> bool:
        if not (witness and witness.stdin and witness.stdout):
            return False
        with contextlib.suppress(BrokenPipeError):
            witness.stdin.write(b"%d\n" % number)
        return bool(int(witness.stdout.readline() or 0))

    with witness or contextlib.nullcontext():
        yield has_got


def _is_in_this_group(child: subprocess.Popen[bytes]) -> bool:
    """A command such as `timeout` or `setsid` leaves it."""
    return os.name != "posix" or child.poll() is not None or os.getpgid(child.pid) == os.getpgrp()
