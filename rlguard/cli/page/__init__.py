"""Writes a job as one page, which needs no network and runs no script."""

import importlib
import os
from pathlib import Path

from rlguard.cli._job import Job
from rlguard.cli._output import remark
from rlguard.core.errors import InputError


def write(job: Job, folder: Path, path: Path) -> None:
    if path.is_file() and path.stat().st_size and path.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"{path} exists and is no page, so it stays as it is; give a name that ends in .html")
    try:
        layout = importlib.import_module("rlguard.cli.page.layout")
    except ModuleNotFoundError as error:
        raise InputError(
            f"the page needs {error.name}, from rlguard's extra `html`: pip install jinja2 matplotlib"
        ) from None
    text, has_evidence = layout.render(job, folder)
    try:
        with open(path, "w", encoding="utf-8", errors="replace") as file:
            if has_evidence and path.is_file():  # it is as private as the files that the text comes from
                os.fchmod(file.fileno(), 0o600)
            file.write(text)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
    remark(f"rlguard: wrote {path}" + ("; it holds training text" if has_evidence else ""))
