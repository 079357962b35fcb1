"""Reads a `datasets` table in chunks, so that memory does not grow with it."""

from collections.abc import Iterator, Sequence
from typing import Any

CHUNK = 1000


def is_table(dataset: object) -> bool:
    import datasets

    return isinstance(dataset, datasets.Dataset)


def is_stream(dataset: object) -> bool:
    import datasets

    return isinstance(dataset, datasets.IterableDataset)


def cells(table: Any, column: str) -> Iterator[Any]:
    # Where a column's types are mixed, later releases of `datasets` keep JSON, which only they decode.
    if "Json(" in repr(table.features[column]) and len(table):
        for rows in table.with_format(None).select_columns([column]).iter(CHUNK):
            yield from rows[column]
        return
    for chunk in _chunks(table, [column]):
        yield from chunk[column].to_pylist()


def rows_of(table: Any, numbers: Sequence[int], columns: Sequence[str]) -> list[dict[str, Any]]:
    """Return these rows with those of the columns that the table has, without the user's transform."""
    present = [name for name in columns if name in table.column_names]
    plain = table.with_format(None).select_columns(present)
    return [plain[int(number)] if present else {} for number in numbers]


def lengths(table: Any, column: str) -> Any:
    """Return the length of each row's list, as a numpy array."""
    import numpy as np
    import pyarrow.compute as pc

    parts = [pc.list_value_length(chunk[column]).fill_null(0).to_numpy() for chunk in _chunks(table, [column])]
    return np.concatenate(parts) if parts else np.zeros(0, dtype=int)


def arrays(table: Any, columns: Sequence[str]) -> Iterator[dict[str, Any]]:
    """Return each row's token columns, as numpy arrays."""
    for chunk in _chunks(table, columns):
        values = [chunk[column].to_numpy(zero_copy_only=False) for column in columns]
        yield from (dict(zip(columns, row, strict=True)) for row in zip(*values, strict=True))


def null_rows(table: Any, column: str) -> list[int]:
    if not table.data.column(column).null_count:
        return []
    return [row for row, cell in enumerate(cells(table, column)) if cell is None]


def positions(table: Any) -> Any:
    """Return each row's place in the table underneath. A filter shares its input's table, and keeps such a list."""
    import numpy as np

    return np.arange(len(table)) if table._indices is None or not len(table) else table._indices.column(0).to_numpy()


def without(size: int, rows: Sequence[int]) -> list[int]:
    gone = set(rows)
    return [row for row in range(size) if row not in gone]


def _chunks(table: Any, columns: Sequence[str]) -> Iterator[Any]:
    if len(table):
        yield from table.with_format("arrow").select_columns(list(columns)).iter(CHUNK)


def in_chunks(column: Any) -> Iterator[Any]:
    """The cells of a list, or of a lazy column, which is far slower to read row by row."""
    for start in range(0, len(column), CHUNK):
        yield from column[start : start + CHUNK]
