"""Adds the counts to what a framework is about to log."""

from collections.abc import Mapping

from rlguard.output import dashboard
from rlguard.patch.call import Call
from rlguard.rules.repairs import Repair


def added_to(call: Call, parameter: str) -> Repair | None:
    """Return the change that adds the counts. It makes a copy, as the caller may use its metrics for more."""
    logged = call[parameter]
    if not isinstance(logged, Mapping) or not (counts := dashboard.metrics(call.run.channel)):
        return None
    return Repair(lambda: call.with_arguments(**{parameter: {**logged, **counts}}), "added the counts")
