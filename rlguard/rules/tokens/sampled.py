"""Finds, for each token of a rollout, the engine's answer that it comes from."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rlguard.events import Turn

_HEAD = 8
"""So many tokens tell one answer from another, where the context does not."""


class Placed(NamedTuple):
    """The row goes on from `start` to `end` as this turn begins."""

    start: int
    end: int
    turn: Turn


def place_by_context(ids: Sequence[int], turns: Sequence[Turn]) -> list[Placed]:
    """Return the turns whose request the row starts with. The responses to one prompt all have its first."""
    fitting = (
        each for each in turns if each.context and ids[each.start - len(each.context) : each.start] == each.context
    )
    return [_placed(ids, each.start, each) for each in fitting]


def place_by_content(ids: Sequence[int], turns: Sequence[Turn], known: Sequence[Placed]) -> list[Placed]:
    """Return the turns that stand elsewhere in the row, as they do once the agent has rewritten what came before."""
    whole = {id(each.turn) for each in known if each.end - each.start == len(each.turn.ids)}
    by_head: dict[tuple[int, ...], list[Turn]] = {}
    for turn in turns:
        if id(turn) not in whole and len(turn.ids) > 1:
            by_head.setdefault(turn.ids[:2], []).append(turn)
    found, at = [], 0
    while at < len(ids):
        candidates = (each for each in by_head.get(tuple(ids[at : at + 2]), ()) if _starts_at(ids, at, each))
        placed = [_placed(ids, at, each) for each in candidates]
        found += placed
        at = max([at + 1, *(each.end for each in placed)])
    return found


def is_part_of_a_turn(stretch: Sequence[int], turns: Sequence[Turn]) -> bool:
    """An agent may leave out the start of an answer, such as its reasoning."""
    wanted = _as_text(stretch)
    return any(
        len(each.ids) >= len(stretch) and stretch[0] in each.ids and wanted in _as_text(each.ids) for each in turns
    )


def stretches(mask: Sequence[bool]) -> Iterator[range]:
    """Give the places of each run of true values."""
    start = 0
    for value, run in itertools.groupby(mask):
        end = start + len(list(run))
        if value:
            yield range(start, end)
        start = end


def shared_start(one: Sequence[int], other: Sequence[int]) -> int:
    size = min(len(one), len(other))
    return size if one[:size] == other[:size] else next(at for at in range(size) if one[at] != other[at])


def _placed(ids: Sequence[int], start: int, turn: Turn) -> Placed:
    return Placed(start, start + shared_start(ids[start : start + len(turn.ids)], turn.ids), turn)


def _starts_at(ids: Sequence[int], at: int, turn: Turn) -> bool:
    """The last token may be a stop token that the agent has dropped."""
    head = turn.ids[: min(_HEAD, max(len(turn.ids) - 1, 2))]
    return ids[at : at + len(head)] == head


def _as_text(ids: Sequence[int]) -> str:
    """Python searches a text far quicker than a list."""
    return f",{','.join(map(str, ids))},"
