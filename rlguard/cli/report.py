"""Merge a job's records: what was found, how often, and on which ranks."""

import argparse
import json
import sys
from pathlib import Path

from rlguard.cli import _fail_on, _output, _records, _summary, page
from rlguard.core.errors import InputError


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="the job's log folder")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--html", type=Path, metavar="FILE", help="write the run as one page, in place of the text")
    _fail_on.configure(parser)


def execute(options: argparse.Namespace) -> int:
    folder = options.folder
    if not folder.is_dir():
        raise InputError(f"{folder} " + ("is a file; give its folder" if folder.exists() else "does not exist"))
    job = _records.merge(_records.files_in(folder))
    if not job.processes and not job.ending:
        raise InputError(
            f"{folder} holds no records"
            + (f" that can be read ({job.skipped[0]})" if job.skipped else "")
            + ": the job ran without RLGUARD, or with another RLGUARD_LOG_DIR, or could not write there"
        )
    if options.html:
        page.write(job, folder, options.html)
    try:
        if options.json:
            print(json.dumps(_summary.as_json(job), indent=2), flush=True)
        elif not options.html:
            print(_summary.as_text(job, messages=True), flush=True)
    except BrokenPipeError:
        if not options.fail_on:
            raise
        _output.discard(sys.stdout)  # `report --fail-on any | head` must still give the verdict
    return _fail_on.exit_code(job, options.fail_on)
