"""The `rlguard` command. Each subcommand is a module with `configure` and `execute`."""

import argparse
import io
import sys
from collections.abc import Sequence

import rlguard
from rlguard.cli import _output, check, doctor, explain, report, run
from rlguard.core.errors import InputError

_COMMANDS = {"run": run, "check": check, "doctor": doctor, "report": report, "explain": explain}


def main(arguments: Sequence[str] | None = None) -> int:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    name = "rlguard"
    try:
        try:
            options = check.parse(_parser(), sys.argv[1:] if arguments is None else list(arguments))
            name += f" {options.name}"
            code: int = _COMMANDS[options.name].execute(options)
            return code
        finally:
            _flush()
    except InputError as error:
        _output.remark(f"{name}: {error}")
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as in `rlguard explain | head`
        return 141
    except OSError as error:
        _output.remark(f"{name}: {error.filename or 'cannot go on'}: {error.strerror or error}")
        return 2


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="rlguard", description=rlguard.__doc__)
    parser.add_argument("--version", action="version", version=f"rlguard {rlguard.__version__}")
    commands = parser.add_subparsers(dest="name", required=True, metavar="COMMAND")
    for name, command in _COMMANDS.items():
        command.configure(commands.add_parser(name, help=command.__doc__, description=command.__doc__))
    return parser


def _flush() -> None:
    """A result that cannot be written is an error. A remark on stderr is not."""
    for stream in filter(None, (sys.stderr, sys.stdout)):
        try:
            stream.flush()
        except OSError as error:
            _output.discard(stream)
            if stream is sys.stdout:
                error.filename = "cannot write the output"
                raise
