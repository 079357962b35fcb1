"""Groups of responses to one prompt, for the rules about rewards."""

from collections.abc import Hashable, Iterable, Sequence


def by_id(ids: Iterable[Hashable]) -> list[list[int]]:
    groups: dict[Hashable, list[int]] = {}
    for row, group in enumerate(ids):
        groups.setdefault(group, []).append(row)
    return list(groups.values())


def consecutive(rows: int, size: int) -> list[list[int]]:
    return [list(range(start, min(start + size, rows))) for start in range(0, rows, size)]


def tied(groups: Iterable[list[int]], scores: Sequence[Hashable]) -> list[list[int]]:
    return [rows for rows in groups if len(rows) > 1 and len({scores[row] for row in rows}) == 1]
