"""Run a command guarded, and end with a summary."""

import argparse
import contextlib
import itertools
import os
import shlex
import shutil
import tempfile

from rlguard.cli import _child, _fail_on, _records, _summary
from rlguard.cli._output import remark
from rlguard.cli._supervisor import Supervisor
from rlguard.core import children, settings
from rlguard.core.errors import InputError
from rlguard.output.record_file import LAUNCHERS_FOLDER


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
        return _child.run(command, dict(os.environ)).code
    chosen = settings.resolve(os.environ, mode=options.mode, log_dir=options.log_dir)
    kept = bool(chosen.log_dir and _is_writable(chosen.log_dir))
    if chosen.evidence and not kept:
        chosen.evidence = False
        remark("rlguard: no evidence is saved, as no record is kept; give a --log-dir that can be written")
    with contextlib.ExitStack() as scratch:
        folder = chosen.log_dir = chosen.log_dir if kept else _temporary_folder(scratch)
        earlier = set(_records.files_in(folder)) if folder else set()
        own_folder = _temporary_folder(scratch)
        variables = children.variables_for(chosen) | ({LAUNCHERS_FOLDER: own_folder} if own_folder else {})
        with Supervisor(chosen, own_folder) as supervisor:
            code = supervisor.note_exit(_child.run(command, variables))
        earlier.discard(supervisor.record_file)
        try:
            if folder is None:
                raise InputError("there is no folder in which a record can be written")
            markers = list(_records.files_in(own_folder)) if own_folder else []
            _keep_gaps(markers, folder)
            own = (path for path in _records.files_in(folder) if path not in earlier)
            job = _records.merge(itertools.chain(own, markers))
        except InputError as error:  # the command's exit code matters more than the summary
            remark(f"rlguard: no summary{', so --fail-on cannot be decided' if options.fail_on else ''}: {error}")
            return code or 2 * bool(options.fail_on)
    remark(
        *_summary.lines(job, messages=False), *([f"  details: rlguard report {shlex.quote(folder)}"] if kept else [])
    )
    return code or _fail_on.exit_code(job, options.fail_on)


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


def _keep_gaps(markers: list[str], folder: str) -> None:
    """Leave them in the log folder if that is back by now, so that a later report knows of them."""
    for marker in markers:
        with contextlib.suppress(OSError):
            shutil.copy(marker, folder)
