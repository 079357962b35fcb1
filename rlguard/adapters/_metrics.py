"""Adds the counts to what a framework is about to log, and takes from it what only its workers have measured."""

from collections.abc import Mapping

from rlguard.output import dashboard
from rlguard.patch.call import Call
from rlguard.rules.repairs import Repair


def note_curves(call: Call, parameter: str, step: object, keys: Mapping[str, str]) -> None:
    """`keys` has the framework's name for each of these curves."""
    if isinstance(logged := call[parameter], Mapping) and type(step) is int:
        call.run.collect_skips(step)
        if values := {curve: logged[key] for curve, key in keys.items() if key in logged}:
            call.run.past.add(step, values)


def added_to(call: Call, parameter: str) -> Repair | None:
    """Return the change that adds the counts. It makes a copy, as the caller may use its metrics for more."""
    logged = call[parameter]
    if not isinstance(logged, Mapping) or not (counts := dashboard.metrics(call.run.channel)):
        return None
    return Repair(lambda: call.with_arguments(**{parameter: {**logged, **counts}}), "added the counts")
