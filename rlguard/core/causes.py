"""Where several rules see one fault, finds the one that knows its cause."""

import dataclasses
import time
from collections.abc import Sequence
from typing import Any

from rlguard.core import runs
from rlguard.core.host import Host
from rlguard.rules.base import Fault, Symptom

KEY = "explained_by"
"""In a fault's details: the rule that has given its cause."""


def note(fault: Fault, symptoms: Sequence[Symptom], run: runs.Run, host: Host) -> None:
    """For a fault that the user has been told of."""
    for symptom in () if fault.routine else symptoms:
        explained = KEY in fault.details
        cause = {
            "rule": fault.details.get(KEY, fault.rule.name),
            "cause": fault.cause if explained else f"{fault.what}: {fault.cause}",
            "fix": fault.fix,
            "time": time.time(),
        }
        _known(run, host)[symptom.name] = cause
        if host.board:
            host.board.put(symptom.name, cause)


def withdraw(rule: str, symptom: Symptom, run: runs.Run, host: Host) -> None:
    if _known(run, host).get(symptom.name, {}).get("rule") == rule:
        del _known(run, host)[symptom.name]
        if host.board:
            host.board.put(symptom.name, None)


def traced(fault: Fault, run: runs.Run, host: Host) -> Fault:
    """With the deeper cause and its fix, if one has been seen since the symptom began."""
    assert fault.symptom
    topic = fault.symptom.name
    cause = (host.board and host.board.get(topic)) or _known(run, host).get(topic)
    if not cause or cause["time"] < fault.since:
        return fault
    return dataclasses.replace(
        fault,
        cause=cause["cause"],
        fix=cause["fix"],
        details={**fault.details, KEY: cause["rule"]},
        variant=f"{fault.variant} after {cause['rule']}",
    )


def _known(run: runs.Run, host: Host) -> dict[str, Any]:
    """With a board, a job's datasets, trainer and optimizers are runs of their own, so the process keeps these."""
    known: dict[str, Any] = (runs.of(None) if host.board else run).memory(KEY, dict)
    return known
