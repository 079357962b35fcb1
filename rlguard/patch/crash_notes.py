"""Adds a note to a framework's own exception, with the arguments' shapes and the earlier findings, but no values."""

from collections.abc import Mapping
from typing import Any

from rlguard.core import signals
from rlguard.output import ledger

_PREFIX = "rlguard: this passed through"
_SHOWN = 4
_LONGEST = 600


def annotate(
    error: Exception,
    function: str,
    parameters: Mapping[str, tuple[int, Any]],
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
) -> None:
    # Describing a strange argument may fail, and the framework's exception matters more than the note.
    with signals.suppress(Exception):
        notes = getattr(error, "__notes__", [])
        if any(str(note).startswith(_PREFIX) for note in notes):
            return
        names = {position: name for name, (position, _) in parameters.items()}
        given = {names.get(position, f"#{position}"): value for position, value in enumerate(args)} | dict(kwargs)
        shapes = ", ".join(f"{name}={_shape(value)}" for name, value in given.items())
        if len(shapes) > _LONGEST:
            shapes = f"{shapes[:_LONGEST]}..."
        counts: dict[str, int] = {}
        for finding in ledger.findings():
            counts[finding.rule] = counts.get(finding.rule, 0) + finding.count
        earlier = ", ".join(f"{rule} ({count})" for rule, count in counts.items()) or "none"
        # What add_note does, which Python 3.10 lacks.
        error.__notes__ = [*notes, f"{_PREFIX} {function}({shapes})\n  earlier findings in this process: {earlier}"]


def _shape(value: Any, depth: int = 0) -> str:
    kind = type(value).__name__
    if value is None:
        return "None"
    if hasattr(type(value), "shape") and hasattr(type(value), "dtype"):
        return f"{kind}({', '.join(map(str, value.shape))}; {str(value.dtype).rpartition('.')[2]})"
    if isinstance(value, (list, tuple, dict)) and value and depth < 2:
        # A dict's keys may be the user's text, so only its values are described.
        items = list(value.values()) if isinstance(value, dict) else value
        shown = [_shape(item, depth + 1) for item in items[:_SHOWN]] + (["..."] if len(items) > _SHOWN else [])
        return f"{kind}[{len(items)}: {', '.join(shown)}]"
    with signals.suppress(Exception):
        return f"{kind}[{len(value)}]"
    return kind
