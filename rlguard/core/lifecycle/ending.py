"""Says how a run or a process has ended, as the record keeps it."""

import sys
import traceback
from typing import Any

from rlguard.core import failures
from rlguard.core.errors import GuardError
from rlguard.core.lifecycle import memory


def by(error: BaseException) -> dict[str, Any]:
    """Return the fields of a Snapshot that tell of this exception."""
    origin = failures.origin(error)
    if isinstance(origin, GuardError):
        return {"outcome": "stopped", "rule": origin.rule or ""}
    if rule := failures.rule_that_stopped_an_actors_start(origin):
        return {"outcome": "stopped", "rule": rule}
    if isinstance(origin, KeyboardInterrupt):
        return {"outcome": "killed", "signal": "SIGINT", "place": failures.place(error)}
    return {
        "outcome": "crashed",
        "exception": type(origin).__name__,
        "place": failures.place(error),
        "is_secondary": failures.follows_from_another_process(error),
    }


def of_this_process() -> dict[str, Any]:
    """Return the peak memory, and the exception that is ending the process. That needs no hook of rlguard's."""
    error = getattr(sys, "last_value", None)
    outermost = next(traceback.walk_tb(error.__traceback__), None) if isinstance(error, BaseException) else None
    # A prompt, a notebook and pytest keep an exception there too, and go on.
    is_uncaught = outermost and outermost[0].f_globals.get("__name__") in ("__main__", "runpy")
    return {"host_peak": memory.host_peak()} | (by(error) if error and is_uncaught and not hasattr(sys, "ps1") else {})
