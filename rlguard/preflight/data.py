"""Loads the user's data as one table of `datasets`, writing only to a scratch folder."""

import contextlib
import glob
import itertools
import shutil
import tempfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rlguard.adapters.datasets._tables import CHUNK
from rlguard.core.errors import InputError
from rlguard.preflight import files, text_rows
from rlguard.preflight.columns import find
from rlguard.preflight.files import File
from rlguard.rules.base import listing, quoted


@dataclass
class Part:
    name: str
    table: Any
    file: File | None = None
    """It is None for a saved dataset, or one from the hub."""
    renamed: dict[str, str] = field(default_factory=dict)
    """It maps the columns that this part spells otherwise than the first part to that one's names."""


def load(sources: Sequence[File | Path | str], split: str, scratch: Path) -> list[Part]:
    import datasets

    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    parts: dict[object, Part] = {}
    for source in sources:
        if isinstance(source, str) or (isinstance(source, Path) and not _holds_shards(source)):
            parts[source] = Part(str(source), _dataset(source, split, scratch))
            continue
        for file in [source] if isinstance(source, File) else files.in_folder(source, split, scratch):
            if file.path.resolve() not in parts:
                parts[file.path.resolve()] = Part(
                    str(file.path), _file(file, Path(tempfile.mkdtemp(dir=scratch))), file
                )
    filled = [part for part in parts.values() if part.table is not None and len(part.table)]
    for part in filled[1:]:
        firsts, own = filled[0].table.column_names, part.table.column_names
        found = {find(name, own, part.name): name for name in firsts}
        part.renamed = {spelt: name for spelt, name in found.items() if spelt and spelt not in firsts}
        part.table = part.table.rename_columns(part.renamed)
    return filled


def what_a_trainer_needs(parts: Sequence[Part], misspelt: Mapping[str, str]) -> str | None:
    """Say what must change in the files, as no trainer is as lenient as this check."""
    tables = [part.file for part in parts if part.file and part.file.kind == "csv"]
    wrong = {file.delimiter: None for file in tables if text_rows.delimiter_of(file) != file.delimiter}
    needs = [f"separate the fields by {text_rows.DELIMITERS[each]}" for each in wrong]
    if any(map(text_rows.starts_with_a_hint, tables)):
        needs.append("remove the line 'sep='")
    if misspelt:
        needs.append(f"rename the columns {quoted(misspelt)} to {quoted(misspelt.values())}")
    if others := [part.name for part in parts if part.renamed]:
        needs.append(f"spell the header of {listing(others)} like that of {parts[0].name}")
    return "; ".join(needs) or None


def left_out(sources: Sequence[File | Path | str], parts: Sequence[Part]) -> list[str]:
    """Return the files of the folders that gave no rows."""
    read = {part.file.path.resolve() for part in parts if part.file}
    folders = [source for source in sources if isinstance(source, Path) and _holds_shards(source)]
    return [str(path) for folder in folders for path in files.shown_in(folder) if path.resolve() not in read]


def joined(parts: Sequence[Part], columns: Collection[str]) -> Any:
    """`columns` are those that the trainer reads."""
    import datasets

    for part in parts:
        if lacking := [column for column in columns if column not in part.table.column_names]:
            raise InputError(f"{part.name} has no column {quoted(lacking[:1])}, which {parts[0].name} has")
        mixed = [column for column in columns if type(part.table.features[column]).__name__ == "Json"]
        if mixed and part.file and part.file.kind == "json":
            text_rows.refuse_mixed_types(part.file, mixed)
    try:
        return datasets.concatenate_datasets([part.table for part in parts]) if len(parts) > 1 else parts[0].table
    except Exception as error:
        other = next((part for part in parts if part.table.features != parts[0].table.features), parts[-1])
        raise InputError(f"{other.name} has other types than {parts[0].name}: {one_line(error)}") from None


@contextlib.contextmanager
def as_parquet(table: Any, scratch: Path) -> Iterator[Path]:
    """Write the table for a framework that reads files itself. Its cache goes with the file."""
    import datasets

    with tempfile.TemporaryDirectory(dir=scratch, ignore_cleanup_errors=True) as folder:
        cache, datasets.config.HF_DATASETS_CACHE = datasets.config.HF_DATASETS_CACHE, folder
        try:
            table.to_parquet(f"{folder}/shard.parquet")
            yield Path(folder, "shard.parquet")
        finally:
            datasets.config.HF_DATASETS_CACHE = cache


def one_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:240]}"


def _holds_shards(folder: Path) -> bool:
    return not files.is_saved_dataset(folder) and any(map(File.if_known, files.shown_in(folder)))


def _dataset(source: Path | str, split: str, scratch: Path) -> Any:
    import datasets

    local = isinstance(source, Path)
    try:
        if local and files.is_saved_dataset(Path(source)):
            table = datasets.load_from_disk(str(source))
        else:
            table = datasets.load_dataset(str(source), split=split, cache_dir=str(scratch) if local else None)
    except Exception as error:
        lead = f"cannot read {source}" if local else f"{source} is no file here, and did not load from the hub"
        raise InputError(f"{lead}: {one_line(error.__cause__ or error)}") from None
    if isinstance(table, dict):
        if split not in table:
            raise InputError(f"{source} has no split {split!r}; choose one of {', '.join(table)} with --split")
        table = table[split]
    return table.with_format(None)


def _file(file: File, scratch: Path) -> Any:
    """Return the file's table, or None if it has no rows."""
    try:
        return _csv(file, scratch) if file.kind == "csv" else _through_datasets(file, scratch)
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"cannot read {file.path}: {one_line(error.__cause__ or error)}") from None


def _csv(file: File, scratch: Path) -> Any:
    """Every cell is text, also one such as NA or 007. Only an empty one is null."""
    import datasets
    import pyarrow as pa

    rows = ({name: cell or None for name, cell in row.cells.items()} for row in text_rows.of(file))
    if not (chunk := list(itertools.islice(rows, CHUNK))):
        return None
    schema, path = pa.schema(dict.fromkeys(chunk[0], pa.string())), str(scratch / "rows.arrow")
    with pa.ipc.new_stream(path, schema) as writer:
        while chunk:
            writer.write_table(pa.Table.from_pylist(chunk, schema))
            chunk = list(itertools.islice(rows, CHUNK))
    return datasets.Dataset.from_file(path)


def _through_datasets(file: File, scratch: Path) -> Any:
    import datasets

    path = scratch / f"plain{file.suffix}" if file.compression else file.path.absolute()
    if file.compression:
        with file.open() as packed, path.open("wb") as plain:
            shutil.copyfileobj(packed, plain)
    with path.open("rb") as plain:
        if files.is_blank(plain):
            return None
    options = {"data_files": glob.escape(str(path)), "split": "train", "cache_dir": str(scratch)}
    try:
        return datasets.load_dataset(file.kind, **options, **{"encoding": "utf-8-sig"} if file.kind == "json" else {})
    except Exception:
        if file.kind == "json":  # its own error gives no line
            text_rows.refuse_mixed_types(file)
        raise
