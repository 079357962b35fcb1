"""Reads the rows of a JSON or CSV file as they are written there, each with its place."""

import contextlib
import csv
import io
import itertools
import json
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from rlguard.core.errors import InputError
from rlguard.preflight.files import File
from rlguard.rules.base import counted, quoted

_TYPES = {str: "text", bool: "true or false", int: "a number", float: "a number", list: "a list", dict: "an object"}
DELIMITERS = {",": "commas", "\t": "tabs", ";": "semicolons", "|": "bars"}
_EXCELS_HINT = re.compile("sep=.")
_SAMPLE = 20
"""So many records decide between delimiters which all split the header."""


@dataclass
class Row:
    cells: dict[str, Any]
    place: str = ""
    line: str | None = None
    """For JSON Lines, this is the text itself."""


def of(file: File) -> Iterator[Row]:
    delimiter = delimiter_of(file) if file.kind == "csv" else None
    with _text_of(file) as text:
        yield from _csv_rows(file, text, delimiter) if delimiter else _json_rows(file, text)


def delimiter_of(file: File) -> str:
    """Return the one that splits the header. If several do, it is the one that splits the first rows alike."""
    widths = {each: _widths(file, each) for each in DELIMITERS}
    splitting = [each for each, own in widths.items() if own and own[0] > 1]
    fitting = [each for each in splitting if len(set(widths[each])) == 1] or splitting
    most = max((widths[each][0] for each in fitting), default=0)
    if len(best := [each for each in fitting if widths[each][0] == most]) > 1:
        raise InputError(
            f"{file.path} can be read as separated by {' or by '.join(DELIMITERS[each] for each in best)}; "
            "quote the fields that hold one of them"
        )
    return best[0] if best else file.delimiter


def starts_with_a_hint(file: File) -> bool:
    """Say whether it has a line such as `sep=;` before its header, which Excel reads and no trainer does."""
    with _text_of(file) as text:
        return bool(_EXCELS_HINT.fullmatch(next(iter(text), "").rstrip("\r\n")))


def refuse_mixed_types(file: File, columns: Collection[str] | None = None) -> None:
    """Refuse a column with values of two types, and also a row that is no JSON."""
    firsts: dict[str, tuple[str, str]] = {}
    for row in of(file):
        for column, cell in row.cells.items():
            if cell is not None and (columns is None or column in columns):
                kind, place = firsts.setdefault(column, (_TYPES[type(cell)], row.place))
                if kind != _TYPES[type(cell)]:
                    raise InputError(
                        f"{file.path}, {row.place}: {quoted([column])} is {_TYPES[type(cell)]}, and in {place} it is "
                        f"{kind}; give a column one type"
                    )


@contextlib.contextmanager
def _text_of(file: File) -> Iterator[Iterable[str]]:
    with file.open() as raw, io.TextIOWrapper(raw, encoding="utf-8-sig", newline="") as text:
        try:
            yield text
        except UnicodeDecodeError:
            raise InputError(f"{file.path} is not UTF-8; save it in that encoding") from None


def _widths(file: File, delimiter: str) -> list[int]:
    """Count the fields of the first records, as far as they can be read with this delimiter."""
    widths = []
    with _text_of(file) as text, contextlib.suppress(InputError):
        for _, fields, _ in itertools.islice(_records(file, text, delimiter), _SAMPLE):
            widths.append(len(fields))
    return widths


def _json_rows(file: File, text: Iterable[str]) -> Iterator[Row]:
    lines = ((number, line) for number, line in enumerate(text, 1) if line.strip())
    number, first = next(lines, (0, ""))
    if first.lstrip().startswith("["):
        values = _parsed(file, "".join([first, *text]), number)
        yield from (_object(file, value, f"record {at}") for at, value in enumerate(values, 1))
        return
    for number, line in itertools.chain([(number, first)] if first else [], lines):  # noqa: B020
        own = line.strip()
        yield _object(file, _parsed(file, own, number), f"line {number}", own)


def _parsed(file: File, text: str, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise InputError(
            f"{file.path}, line {line}: not valid JSON: {error.msg.lower()}, at column {error.colno}"
        ) from None


def _object(file: File, value: Any, place: str, line: str | None = None) -> Row:
    if not isinstance(value, dict):
        raise InputError(
            f"{file.path}, {place}: a row must be an object, and this is {_TYPES.get(type(value), 'null')}"
        )
    return Row(value, place, line)


def _csv_rows(file: File, text: Iterable[str], delimiter: str) -> Iterator[Row]:
    header: list[str] = []
    for number, fields, lines in _records(file, text, delimiter):
        where = f"{file.path}, line {number}"
        if not header:
            header = _header(where, fields)
        elif len(fields) > len(header):
            raise InputError(f"{where}: the row has {len(fields)} fields, and the header has {len(header)}")
        elif (
            delimiter == "\t"
            and len(lines) > 1
            and all(each.count("\t") + 1 == len(header) for each in lines if each.strip())
        ):
            raise InputError(
                f"{where}: a quote opens a field that runs to line {number + len(lines) - 1}, but each of those lines "
                f"has the header's {counted(len(header), 'field')}; quote a field that holds a quote, and double that"
            )
        else:
            yield Row(dict(itertools.zip_longest(header, fields, fillvalue="")), f"line {number}")


def _records(file: File, text: Iterable[str], delimiter: str) -> Iterator[tuple[int, list[str], list[str]]]:
    """Yield each with its first line's number and its lines. A spreadsheet saves an empty row as bare delimiters."""
    lines: list[str] = []
    csv.field_size_limit(2**31 - 1)
    reader = csv.reader((lines.append(line) or line for line in text), delimiter=delimiter, strict=True)  # type: ignore[func-returns-value]
    try:
        for fields in reader:
            names_the_delimiter = reader.line_num == 1 and _EXCELS_HINT.fullmatch(lines[0].rstrip("\r\n"))
            if any(field.strip() for field in fields) and not names_the_delimiter:
                yield reader.line_num - len(lines) + 1, fields, lines
            lines.clear()
    except csv.Error:
        raise InputError(
            f"{file.path}, line {reader.line_num - len(lines) + 1}: a field opens with a quote and does not end with "
            "one; quote the whole field, and double the quotes within it"
        ) from None


def _header(where: str, names: list[str]) -> list[str]:
    names = [name or f"Unnamed: {at}" for at, name in enumerate(names)]
    if twice := [name for at, name in enumerate(names) if name in names[:at]]:
        raise InputError(f"{where}: the header names {quoted(twice[:1])} twice")
    return names
