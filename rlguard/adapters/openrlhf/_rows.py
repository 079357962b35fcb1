"""Finds the rows that OpenRLHF's datasets cannot use."""

from collections.abc import Collection
from typing import Any

from rlguard.adapters.datasets import _tables
from rlguard.adapters.openrlhf._flags import flag
from rlguard.rules.base import Fault
from rlguard.rules.data import malformed_row


def check(
    table: Any,
    columns: dict[str, str],
    *,
    chat: bool,
    strict: Collection[str],
    crashed: bool,
    dropped: Collection[int] = (),
) -> Fault | None:
    """`columns` maps settings to column names. Those in `strict` must hold messages with a chat template,
    and text without one; OpenRLHF converts the others.

    Rows that OpenRLHF dropped itself do no harm. Rows are read one by one only after a crash.
    """
    gone = set(dropped)
    for setting, column in columns.items():
        if column not in table.column_names:
            return malformed_row.missing_column(column, table.column_names, flag(setting)) if crashed else None
        if nulls := [row for row in _tables.null_rows(table, column) if row not in gone]:
            return malformed_row.found(column, nulls, malformed_row.NULL, len(table))
        first = next((cell for cell in _tables.cells(table, column) if cell is not None), "")
        if not chat and (isinstance(first, (list, dict)) or (setting in strict and not isinstance(first, str))):
            fix = f"pass {flag('data.apply_chat_template')} for lists of messages; otherwise make the column text"
            problem, rows = f"has the type {type(first).__name__}, not str", _tables.without(len(table), list(gone))
            if malformed_row.is_sharegpt_message(first):
                problem, fix = malformed_row.SHAREGPT_PAIR, ""
            return malformed_row.found(column, rows, problem, len(table), fix) if rows else None
    for setting, column in columns.items() if chat and crashed else ():
        problems = (
            None if isinstance(cell, str) and setting not in strict else malformed_row.chat_problem(cell)
            for cell in _tables.cells(table, column)
        )
        if fault := malformed_row.check_column(column, problems, len(table)):
            return fault
    return None
