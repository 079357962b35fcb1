"""Run a command guarded, and end with a summary."""

import argparse
import contextlib
import os
import shlex
import signal
import subprocess
import tempfile

from rlguard.cli import _fail_on, _records, report
from rlguard.cli._output import remark
from rlguard.runtime import children, settings
from rlguard.runtime.errors import InputError

_FORWARDED = ("SIGINT", "SIGQUIT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "rlguard run [--mode M] [--log-dir D] [--fail-on any|RULE,...] -- COMMAND..."
    parser.add_argument("--mode", type=str.lower, choices=settings.MODES, help="default: $RLGUARD, or fix")
    parser.add_argument("--log-dir", metavar="D", help="keep the record here; default: $RLGUARD_LOG_DIR, or nowhere")
    _fail_on.configure(parser)
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="COMMAND", help="the command and its arguments")


def execute(options: argparse.Namespace) -> int:
    command = options.command[1:] if options.command[:1] == ["--"] else options.command
    if not command:
        raise InputError("no command; try `rlguard run -- python train.py`")
    if settings.switched_off(os.environ):
        remark("rlguard: RLGUARD is set to off, so this command runs unguarded")
        return _run(command, dict(os.environ))
    chosen = settings.resolve(os.environ, mode=options.mode, log_dir=options.log_dir)
    kept = bool(chosen.log_dir and _is_writable(chosen.log_dir))
    if chosen.evidence and not kept:
        chosen.evidence = False
        remark("rlguard: no evidence is saved, as no record is kept; give a --log-dir that can be written")
    with contextlib.ExitStack() as scratch:
        folder = chosen.log_dir = chosen.log_dir if kept else _temporary_folder(scratch)
        earlier = set(_records.files_in(folder)) if folder else set()
        code = _run(command, children.variables_for(chosen))
        try:
            if folder is None:
                raise InputError("there is no folder in which a record can be written")
            job = _records.merge(path for path in _records.files_in(folder) if path not in earlier)
        except InputError as error:  # the command's exit code matters more than the summary
            remark(f"rlguard: no summary{', so --fail-on cannot be decided' * bool(options.fail_on)}: {error}")
            return code or 2 * bool(options.fail_on)
    remark(*report.lines(job, messages=False), *[f"  details: rlguard report {shlex.quote(folder)}"] * kept)
    return code or int(_fail_on.fails(job, options.fail_on))


def _temporary_folder(scratch: contextlib.ExitStack) -> str | None:
    try:
        return scratch.enter_context(tempfile.TemporaryDirectory(prefix="rlguard-", ignore_cleanup_errors=True))
    except OSError:
        return None


def _is_writable(folder: str) -> bool:
    try:
        os.makedirs(folder, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        remark(f"rlguard: cannot write in {folder} ({error.strerror}); no record is kept")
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
            remark(f"rlguard run: cannot run {command[0]}: {error.strerror}")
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
