"""Words a fault as the user reads it, and as the record keeps it."""

from typing import Any

from rlguard.core.run_state import RunState
from rlguard.events import Dataset, Event, Images, Setup, Step, Trajectories
from rlguard.output import log
from rlguard.rules.base import Fault, numbered

ROWS_KEPT = 20
_SAMPLES = (Trajectories, Images)
"""A row's place in one of these is no place in a batch."""


def describe(fault: Fault, place: str, run: RunState, event: Event | None, outcome: str) -> tuple[str, dict[str, Any]]:
    details, phase = dict(fault.details), run.phase
    numbers = fault.rows if fault.of_dataset is None or run.census.has_the_users_numbers else ()
    if phase:
        details.update(phase=phase)
    if fault.rows:
        details.update(affected=len(fault.rows), rows=list(numbers[:ROWS_KEPT]))
    if fault.of_dataset is not None:
        details.update(dataset_size=fault.of_dataset.size)
    rows = [numbered("row", numbers)] if event is None or isinstance(event, Dataset) else _locate(fault, event, details)
    lines = {
        "where": "; ".join(filter(None, [place, phase and f"phase {phase!r}", fault.where, *rows])),
        "cause": fault.cause,
        "action": outcome,
        "fix": fault.fix,
        "more": f"rlguard explain {fault.rule.name}",
    }
    body = [f"  {label + ':':<8}{text}" for label, text in lines.items() if text]
    return "\n".join(log.printable(line) for line in [f"rlguard[{fault.rule.name}]: {fault.what}", *body]), details


def _locate(fault: Fault, event: Event, details: dict[str, Any]) -> list[str]:
    """A row of a batch is gone by the time that the user looks, so this adds what can be found again."""
    ranks = sorted({event.ranks[row] for row in fault.rows}) if event.ranks else []
    known = event.source_rows if fault.rows else None
    sources = sorted({source for row in fault.rows if (source := known[row]) is not None}) if known else []
    found = {"step": event.step, "ranks": ranks, "source_rows": sources[:ROWS_KEPT]}
    details.update({key: value for key, value in found.items() if value not in (None, [])})
    numbering = f" (by {event.names['source_row']})" if sources and "source_row" in event.names else ""
    noun = "row" if isinstance(event, (Setup, Step)) else "batch row"
    return [
        "" if event.step is None else f"step {event.step}",
        numbered("rank", ranks),
        "" if isinstance(event, _SAMPLES) else numbered(noun, fault.rows),
        numbered("dataset row", sources) + numbering,
    ]
