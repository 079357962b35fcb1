"""Loads the user's data through `datasets`, writing only to a scratch folder."""

import glob
from pathlib import Path
from typing import Any

from rlguard.runtime.errors import InputError

_TEXT = {"encoding": "utf-8-sig"}
_FORMATS: dict[str, tuple[str, dict[str, str]]] = {
    ".jsonl": ("json", _TEXT),
    ".ndjson": ("json", _TEXT),
    ".json": ("json", _TEXT),
    ".csv": ("csv", _TEXT),
    ".tsv": ("csv", _TEXT | {"sep": "\t"}),
    ".parquet": ("parquet", {}),
}
_EXPECTED = {
    "json": " as UTF-8 JSON, one object a line or one array, with one type in each column",
    "csv": " as UTF-8 with a header line and then rows, separated by commas (.csv) or tabs (.tsv)",
}


def check_source(source: str) -> None:
    """What can be said before the slow imports."""
    path = Path(source)
    if path.is_file():
        if path.suffix.lower() not in _FORMATS:
            raise InputError(f"cannot tell the format of {source}; its name must end in {', '.join(_FORMATS)}")
        with path.open("rb") as file:
            if not any(block.strip(b"\xef\xbb\xbf \t\r\n[]") for block in iter(lambda: file.read(4096), b"")):
                raise InputError(f"{source} is empty")
    elif not path.is_dir() and (path.suffix.lower() in _FORMATS or source.count("/") > 1 or source[:1] in "./~"):
        raise InputError(f"{source} does not exist")


def load(source: str, split: str, scratch: Path) -> Any:
    import datasets

    path = Path(source)
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    try:
        if path.is_file():
            builder, options = _FORMATS[path.suffix.lower()]
            files = glob.escape(str(path.absolute()))
            table = datasets.load_dataset(builder, data_files=files, split="train", cache_dir=str(scratch), **options)
        elif (path / "state.json").exists() or (path / "dataset_dict.json").exists():
            table = datasets.load_from_disk(source)
        else:
            table = datasets.load_dataset(source, split=split, cache_dir=str(scratch) if path.exists() else None)
    except Exception as error:
        lead = f"cannot read {source}" if path.exists() else f"{source} is no file here, and did not load from the hub"
        expected = _EXPECTED.get(_FORMATS[path.suffix.lower()][0], "") if path.is_file() else ""
        raise InputError(f"{lead}{expected}: {one_line(error.__cause__ or error)}") from None
    if isinstance(table, dict):
        if split not in table:
            raise InputError(f"{source} has no split {split!r}; choose one of {', '.join(table)} with --split")
        table = table[split]
    if not len(table):
        raise InputError(f"{source} is empty")
    return table.with_format(None)


def one_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:240]}"
