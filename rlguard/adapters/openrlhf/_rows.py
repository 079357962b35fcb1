"""Finds the rows that OpenRLHF's datasets cannot use."""

from collections.abc import Collection
from typing import Any

from rlguard.adapters.datasets import _cells, _tables
from rlguard.adapters.openrlhf._flags import flag
from rlguard.events import BadColumn, Reason


def bad_columns(
    table: Any,
    columns: dict[str, str],
    *,
    chat: bool,
    strict: Collection[str],
    crashed: bool,
    dropped: Collection[int] = (),
) -> list[BadColumn]:
    """Find the columns that OpenRLHF cannot read.

    `columns` maps settings to column names. Those in `strict` must hold messages with a chat template,
    and text without one; OpenRLHF converts the others.

    Rows that OpenRLHF dropped itself do no harm. Rows are read one by one only after a crash.
    """
    gone = set(dropped)
    for setting, column in columns.items():
        if column not in table.column_names:
            return _cells.missing(column, table.column_names, flag(setting)) if crashed else []
        if nulls := [row for row in _tables.null_rows(table, column) if row not in gone]:
            return [BadColumn(column, _cells.NULL, nulls)]
        first = next((cell for cell in _tables.cells(table, column) if cell is not None), "")
        if not chat and (isinstance(first, (list, dict)) or (setting in strict and not isinstance(first, str))):
            fix = f"pass {flag('data.apply_chat_template')} for lists of messages; otherwise make the column text"
            reason = Reason(f"has the type {type(first).__name__}, not str", fix)
            reason = _cells.SHAREGPT_PAIR if _cells.is_sharegpt_message(first) else reason
            return [BadColumn(column, reason, rows)] if (rows := _tables.without(len(table), list(gone))) else []
    for setting, column in columns.items() if chat and crashed else ():
        problems = (
            None if isinstance(cell, str) and setting not in strict else _cells.chat_problem(cell)
            for cell in _tables.cells(table, column)
        )
        if bad := _cells.in_column(column, problems):
            return bad
    return []
