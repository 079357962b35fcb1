"""Runs `rlguard check`. For a file, it does so in the test's own process, to spare the imports."""

import json
import os
import sys

import rlguard
from integrations import proof
from rlguard.cli import main


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def check(capfd, data, target, lengths, *flags, tokenizer=None):
    """Returns the exit code, stdout (parsed under --json) and stderr."""
    capfd.readouterr()
    variables = dict(os.environ)
    arguments = [
        *(data if isinstance(data, list) else [data]),
        "--for",
        target,
        "--tokenizer",
        tokenizer or proof.tokenizer_folder(),
        "--max-length",
        lengths,
    ]
    try:
        code = main(["check", *map(str, (*arguments, *flags))])
    finally:
        rlguard.uninstall()
        os.environ.clear()
        os.environ.update(variables)
    out, err = capfd.readouterr()
    return code, json.loads(out) if "--json" in flags and code < 2 else out, err


def command(*words, options=(), run=proof.python, **more):
    """`rlguard check --json` on a Python command, which must leave no process. Returns the process and its JSON."""
    done = run("-m", "integrations.leftovers", "check", "--json", *options, "--", sys.executable, *words, **more)
    assert "left behind" not in done.stderr and done.stdout, done.stderr
    return done, json.loads(done.stdout)


def taught(outcome):
    return "".join(piece["text"] for piece in outcome["example"]["pieces"] if piece["loss"])


def counts(capfd, data, target, length, *flags):
    code, result, err = check(capfd, data, target, length, "--json", *flags)
    assert code == 0, err
    return result["results"][0]
