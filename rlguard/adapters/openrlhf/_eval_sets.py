"""Tells an eval set from a training set while it is built. OpenRLHF makes both with the same call."""

import re

from rlguard.adapters.datasets import _tables
from rlguard.patch.call import Call
from rlguard.rules.base import EVAL_SET, Fault

_EVAL_NAME = re.compile(r"(^|_)(eval|val|valid|validation)(_|$)", re.IGNORECASE)


def is_being_built(call: Call) -> bool:
    """Go by what the caller calls the table. OpenRLHF's commands, and the scripts made from them, say `eval_data`."""
    tables = {id(each) for each in call.arguments if _tables.is_table(each)}
    caller = next((frame for frame in call.callers() if frame.f_locals.get("self") is not call.instance), None)
    names = [name for name, value in list(caller.f_locals.items()) if id(value) in tables] if caller else []
    return any(map(_EVAL_NAME.search, names)) and not any("train" in name.lower() for name in names)


def labelled(call: Call, fault: Fault | None) -> Fault | None:
    """Return the fault, which now says so if it is about an eval set."""
    if fault and is_being_built(call):
        fault.where = EVAL_SET
    return fault
