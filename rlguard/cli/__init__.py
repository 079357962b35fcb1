"""The `rlguard` command. Each subcommand is a module with `configure` and `execute`."""

import argparse
import os
import sys
from collections.abc import Sequence

import rlguard
from rlguard.cli import check, doctor, explain, report, run
from rlguard.runtime.errors import InputError
from rlguard.runtime.log import printable

_COMMANDS = {"run": run, "check": check, "doctor": doctor, "report": report, "explain": explain}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="rlguard", description=rlguard.__doc__)
    parser.add_argument("--version", action="version", version=f"rlguard {rlguard.__version__}")
    commands = parser.add_subparsers(dest="name", required=True, metavar="COMMAND")
    for name, command in _COMMANDS.items():
        command.configure(commands.add_parser(name, help=command.__doc__, description=command.__doc__))
    options = check.parse(parser, sys.argv[1:] if arguments is None else list(arguments))
    try:
        code: int = _COMMANDS[options.name].execute(options)
        sys.stdout.flush()
        return code
    except InputError as error:
        print(f"rlguard {options.name}: {printable(str(error))}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as in `rlguard explain | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
