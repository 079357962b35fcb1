"""Writes the usable rows and the others to files of their own. A file gets its name only once both are whole."""

import contextlib
import csv
import dataclasses
import io
import itertools
import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

from rlguard.adapters.datasets import _tables
from rlguard.core.errors import InputError
from rlguard.preflight import text_rows
from rlguard.preflight.data import Part, one_line
from rlguard.preflight.files import File
from rlguard.preflight.job import Job
from rlguard.preflight.text_rows import Row

RULE_COLUMN = "rlguard_rule"


@dataclasses.dataclass(frozen=True)
class Output:
    file: File
    rejects: bool


def outputs(job: Job, sources: Sequence[File | Path | str]) -> list[Output]:
    """Return the files to write, and refuse what can be refused before any work is done."""
    named = [(name, rejects) for name, rejects in ((job.keep, False), (job.rejects, True)) if name is not None]
    wanted = [Output(File.named(Path(name)), rejects) for name, rejects in named]
    if wanted and (len(job.lengths) > 1 or job.sample):
        raise InputError("--keep and --rejects sort every row at one length, so give one --max-length and no --sample")
    paths = [each.file.path.resolve() for each in wanted]
    if len(set(paths)) < len(paths):
        raise InputError("--keep and --rejects name the same file")
    for each, path in zip(wanted, paths, strict=True):
        if any(_is_in(path, source) for source in sources):
            raise InputError(f"{each.file.path} is the input, or in its folder; write somewhere else")
        if path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
            raise InputError(f"cannot write {each.file.path}: it is a folder, or its folder is missing or read-only")
    return wanted


def refuse_lossy(wanted: Sequence[Output], parts: Sequence[Part]) -> None:
    for each in wanted:
        if any(part.file and _is_in(each.file.path, part.file) for part in parts):  # a folder may hold a link to it
            raise InputError(f"{each.file.path} is the input; write somewhere else")
        if each.file.kind == "csv" and not all(part.file and part.file.kind == "csv" for part in parts):
            raise InputError(f"{each.file.path} could not hold these rows' types; write .jsonl or .parquet")


def write(wanted: Sequence[Output], parts: Sequence[Part], table: Any, rules: Mapping[int, str]) -> None:
    """`rules` has the rule of each row that is lost."""
    with contextlib.ExitStack() as leftovers:
        drafts = {}
        for each in wanted:
            path = each.file.path.resolve()
            draft = drafts[path] = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
            leftovers.callback(draft.unlink, missing_ok=True)
            try:
                with dataclasses.replace(each.file, path=draft).open("wb") as stream:
                    _write(stream, each, parts, table, rules)
            except OSError as error:
                raise InputError(f"cannot write {each.file.path}: {error.strerror or error}") from None
            except TypeError as error:
                raise InputError(
                    f"{each.file.path} cannot hold these rows ({one_line(error)}); write .parquet"
                ) from None
        for path, draft in drafts.items():
            os.replace(draft, path)


def _is_in(path: Path, source: File | Path | str) -> bool:
    if isinstance(source, File):
        return path.exists() and path.samefile(source.path)
    return isinstance(source, Path) and path.is_relative_to(source.resolve())


def _write(stream: IO[bytes], output: Output, parts: Sequence[Part], table: Any, rules: Mapping[int, str]) -> None:
    if output.file.kind == "parquet":
        _write_parquet(stream, table, output.rejects, rules)
        return
    everyone = enumerate(itertools.chain.from_iterable(map(_rows_of, parts)))
    rows = (
        Row(row.cells | {RULE_COLUMN: rules[number]}) if output.rejects else row
        for number, row in everyone
        if (number in rules) == output.rejects
    )
    # That spells a lone surrogate as JSON does.
    with io.TextIOWrapper(stream, encoding="utf-8", errors="backslashreplace", newline="") as text:
        if output.file.kind == "csv":
            header = list(dict.fromkeys([*table.column_names, RULE_COLUMN] if output.rejects else table.column_names))
            writer = csv.DictWriter(text, header, delimiter=output.file.delimiter)
            writer.writeheader()
            writer.writerows(row.cells for row in rows)
        else:
            _write_json(text.write, rows, as_array=output.file.suffix == ".json")


def _rows_of(part: Part) -> Iterator[Row]:
    """A table would fill in the keys that a row lacks, and turn some texts and whole numbers into other types."""
    if part.file is None or part.file.kind == "parquet":
        yield from map(Row, part.table)
        return
    count = 0
    for row in text_rows.of(part.file):
        count += 1
        yield Row({part.renamed.get(name, name): cell for name, cell in row.cells.items()}) if part.renamed else row
    if count != len(part.table):
        raise InputError(f"cannot copy the rows of {part.name}: it is neither one object a line nor one array of them")


def _write_json(put: Callable[[str], object], rows: Iterable[Row], as_array: bool) -> None:
    lines = (row.line or json.dumps(row.cells, ensure_ascii=False) for row in rows)
    put("[" if as_array else "")
    for number, line in enumerate(lines):
        put(f"{',' if number else ''}\n{line}" if as_array else f"{line}\n")
    put("\n]\n" if as_array else "")


def _write_parquet(stream: IO[bytes], table: Any, rejects: bool, rules: Mapping[int, str]) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    rows = table.with_format("arrow").remove_columns(
        [RULE_COLUMN] if rejects and RULE_COLUMN in table.column_names else []
    )
    schema = rows[:0].schema
    with pq.ParquetWriter(stream, schema.append(pa.field(RULE_COLUMN, pa.string())) if rejects else schema) as writer:
        for start in range(0, len(rows), _tables.CHUNK):
            chunk = rows[start : start + _tables.CHUNK]
            numbers = range(start, start + len(chunk))
            own = chunk.filter(pa.array([(number in rules) == rejects for number in numbers]))
            names = pa.array([rules[number] for number in numbers if number in rules], pa.string())
            writer.write_table(own.append_column(RULE_COLUMN, names) if rejects else own)
