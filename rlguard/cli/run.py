"""Run a command guarded, and end with a summary."""

import argparse
import contextlib
import os
import shlex
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from rlguard.cli import _records, report
from rlguard.runtime import children, settings
from rlguard.runtime.errors import InputError
from rlguard.runtime.log import printable

_FORWARDED = ("SIGINT", "SIGQUIT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "rlguard run [--mode M] [--log-dir D] -- COMMAND..."
    parser.add_argument("--mode", type=str.lower, choices=settings.MODES, help="default: $RLGUARD, or fix")
    parser.add_argument("--log-dir", metavar="D", help="keep the record here; default: $RLGUARD_LOG_DIR, or nowhere")
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="COMMAND", help="the command and its arguments")


def execute(options: argparse.Namespace) -> int:
    command = options.command[1:] if options.command[:1] == ["--"] else options.command
    if not command:
        raise InputError("no command; try `rlguard run -- python train.py`")
    if settings.switched_off(os.environ):
        print("rlguard: RLGUARD is set to off, so this command runs unguarded", file=sys.stderr)
        return _run(command, dict(os.environ))
    chosen = settings.resolve(os.environ, mode=options.mode, log_dir=options.log_dir)
    with tempfile.TemporaryDirectory(prefix="rlguard-", ignore_cleanup_errors=True) as scratch:
        kept = chosen.log_dir and _is_writable(chosen.log_dir)
        folder = Path(chosen.log_dir if chosen.log_dir and kept else scratch)
        chosen.log_dir = str(folder)
        earlier = set(_records.files_in(folder))
        code = _run(command, children.variables_for(chosen))
        try:
            summary = report.as_text(_records.merge(set(_records.files_in(folder)) - earlier), messages=False)
        except InputError as error:  # the command's exit code matters more than the summary
            summary = f"rlguard: no summary: {printable(str(error))}"
    print(summary, file=sys.stderr)
    if kept:
        print(printable(f"  details: rlguard report {shlex.quote(str(folder))}"), file=sys.stderr)
    return code


def _is_writable(folder: str) -> bool:
    try:
        os.makedirs(folder, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        print(printable(f"rlguard: cannot write in {folder} ({error.strerror}); no record is kept"), file=sys.stderr)
        return False
    return True


def _run(command: list[str], variables: dict[str, str]) -> int:
    child: subprocess.Popen[bytes] | None = None
    early: list[int] = []

    def forward(number: int, _: object) -> None:
        if child is None:
            early.append(number)
        elif not _terminal_sent(number):
            child.send_signal(number)

    numbers = [getattr(signal, name) for name in _FORWARDED if hasattr(signal, name)]
    with contextlib.ExitStack() as handlers:
        for number in numbers:
            if signal.getsignal(number) is not signal.SIG_IGN:  # nohup's choice is inherited as it is
                handlers.callback(signal.signal, number, signal.signal(number, forward))
        try:
            child = subprocess.Popen(command, env=variables, close_fds=False)
        except OSError as error:
            print(printable(f"rlguard run: cannot run {command[0]}: {error.strerror}"), file=sys.stderr)
            raise SystemExit(127 if isinstance(error, FileNotFoundError) else 126) from None
        for number in early:
            child.send_signal(number)
        code = child.wait()
    return code if code >= 0 else 128 - code


def _terminal_sent(number: int) -> bool:
    """Ctrl-C reaches the child directly, and a second one would cut its clean-up short."""
    if signal.Signals(number).name not in ("SIGINT", "SIGQUIT"):
        return False
    try:
        with open("/dev/tty", "rb") as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False
