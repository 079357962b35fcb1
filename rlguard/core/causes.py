"""Where several rules see one fault, this finds the one that knows its cause."""

import dataclasses
import time
from collections.abc import Sequence

from rlguard.core.channel import Channel
from rlguard.rules.base import Fault, Symptom

KEY = "explained_by"
"""A fault's details name the rule that has given its cause under this key."""


def note(fault: Fault, symptoms: Sequence[Symptom], notes: Channel) -> None:
    """Remember that a fault, of which the user has been told, explains these symptoms."""
    for symptom in () if fault.routine else symptoms:
        cause = {
            "rule": fault.details.get(KEY, fault.rule.name),
            "cause": fault.cause if KEY in fault.details else f"{fault.what}: {fault.cause}",
            "fix": fault.fix,
            "time": time.time(),
        }
        notes.post(symptom.name, cause)


def withdraw(rule: str, symptom: Symptom, notes: Channel) -> None:
    if (notes.read(symptom.name) or {}).get("rule") == rule:
        notes.post(symptom.name, None)


def traced(fault: Fault, notes: Channel) -> Fault:
    """Return the fault with its deeper cause and that one's fix, if one has been seen since the symptom began."""
    cause = notes.read(fault.chain.symptom.name) if fault.chain.symptom else None
    if not cause or cause["time"] < fault.chain.since:
        return fault
    return dataclasses.replace(
        fault,
        cause=cause["cause"],
        fix=cause["fix"],
        details={**fault.details, KEY: cause["rule"]},
        variant=f"{fault.variant} after {cause['rule']}",
    )
