"""Works out which files the user means, and of what format each is."""

import contextlib
import glob
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Literal

from rlguard.core.errors import InputError
from rlguard.rules.base import listing

_KINDS = {".jsonl": "json", ".ndjson": "json", ".json": "json", ".csv": "csv", ".tsv": "csv", ".parquet": "parquet"}
_COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz", ".zst": "zstd"}
_NO_DATA = {"dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json", "config.json", "README.md"}


@dataclass(frozen=True)
class File:
    path: Path
    suffix: str
    compression: str | None

    @classmethod
    def named(cls, path: Path) -> "File":
        if file := cls.if_known(path):
            return file
        endings = f"{', '.join(_KINDS)}, perhaps followed by {', '.join(_COMPRESSIONS)}"
        raise InputError(f"cannot tell the format of {path}; its name must end in {endings}")

    @classmethod
    def if_known(cls, path: Path) -> "File | None":
        compression = _COMPRESSIONS.get(path.suffix.lower())
        suffix = (path.with_suffix("") if compression else path).suffix.lower()
        return cls(path, suffix, compression) if suffix in _KINDS else None

    @property
    def kind(self) -> str:
        return _KINDS[self.suffix]

    @property
    def delimiter(self) -> str:
        return "\t" if self.suffix == ".tsv" else ","

    @contextlib.contextmanager
    def open(self, mode: Literal["rb", "wb"] = "rb") -> Iterator[IO[bytes]]:
        from fsspec.compression import compr

        if self.compression not in compr:
            raise InputError(f"{self.path} needs the package zstandard")
        with self.path.open(mode) as raw, compr[self.compression](raw, mode=mode) as plain:
            yield plain


def shown_in(folder: Path) -> list[Path]:
    """Return the folder's files that may hold data."""
    paths = [path for path in sorted(folder.rglob("*")) if path.is_file() and path.name not in _NO_DATA]
    return [path for path in paths if not any(part.startswith((".", "__")) for part in path.relative_to(folder).parts)]


def is_saved_dataset(path: Path) -> bool:
    return (path / "state.json").exists() or (path / "dataset_dict.json").exists()


def resolve(sources: Sequence[str]) -> list[File | Path | str]:
    """Return files, folders and hub names, with globs expanded. That much can be done before the slow imports."""
    found: dict[object, File | Path | str] = {}
    for source in sources:
        path = Path(source)
        matches = [path] if path.exists() else sorted(map(Path, glob.glob(source, recursive=True)))
        if not matches and (
            File.if_known(path) or source.count("/") > 1 or source[:1] in "./~" or glob.has_magic(source)
        ):
            raise InputError(f"{source} " + ("matches no file" if glob.has_magic(source) else "does not exist"))
        alone = len(sources) == len(matches) == 1
        for match in matches:
            found.setdefault(match.resolve(), match if match.is_dir() else _with_rows(File.named(match), alone))
        found |= {} if matches else {source: source}
    return list(found.values())


def in_folder(folder: Path, split: str, scratch: Path) -> list[File]:
    """`datasets` would pass over a shard whose name shows no split, and say nothing."""
    files = {os.path.abspath(path): file for path in shown_in(folder) if (file := File.if_known(path))}
    splits = _splits_in(folder, scratch) or {"train": list(files)}
    if split not in splits:
        raise InputError(f"{folder} has no split {split!r}; choose one of {', '.join(splits)} with --split")
    card = folder / "README.md"
    named = {name for each in splits.values() for name in each}
    others = (
        [] if card.exists() and b"\nconfigs:" in card.read_bytes() else [name for name in files if name not in named]
    )
    if others and len(splits) > 1:
        names = listing([files[name].path.name for name in others])
        raise InputError(f"{folder} has the splits {', '.join(splits)}, and {names} belongs to none; name the files")
    own = [files[name] for name in sorted({*splits[split], *others}) if name in files]
    return sorted(own, key=lambda file: split not in str(file.path.relative_to(folder)))


def _splits_in(folder: Path, scratch: Path) -> dict[str, list[str]]:
    import datasets

    try:
        builder = datasets.load_dataset_builder(os.path.abspath(folder), cache_dir=str(scratch))
    except (ValueError, FileNotFoundError):  # it knows fewer names of files, and no mixed formats
        return {}
    inside = {str(path.resolve()): os.path.abspath(path) for path in folder.rglob("*")}
    return {
        str(split): [inside.get(os.path.realpath(name), name) for name in names]
        for split, names in builder.config.data_files.items()
    }


def is_blank(file: IO[bytes]) -> bool:
    return not any(block.strip(b"\xef\xbb\xbf \t\r\n[]") for block in iter(lambda: file.read(4096), b""))


def _with_rows(file: File, alone: bool) -> File:
    """One of many shards may be empty."""
    with file.path.open("rb") as raw:
        if alone and is_blank(raw):
            raise InputError(f"{file.path} is empty")
    return file
