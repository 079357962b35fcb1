"""Tells an eval set from a training set while it is built. OpenRLHF makes both with the same call."""

import re
from typing import Any

from rlguard.adapters.datasets import _tables
from rlguard.events import EVAL_SET, Dataset
from rlguard.patch.call import Call

_EVAL_NAME = re.compile(r"(^|_)(eval|val|valid|validation)(_|$)", re.IGNORECASE)


def is_being_built(call: Call) -> bool:
    """Go by what the caller calls the table. OpenRLHF's commands, and the scripts made from them, say `eval_data`."""
    tables = {id(each) for each in call.arguments if _tables.is_table(each)}
    caller = next((frame for frame in call.callers() if frame.f_locals.get("self") is not call.instance), None)
    names = [name for name, value in list(caller.f_locals.items()) if id(value) in tables] if caller else []
    return any(map(_EVAL_NAME.search, names)) and not any("train" in name.lower() for name in names)


def event(call: Call, length: int, **fields: Any) -> Dataset:
    """Describe the dataset whose constructor has run."""
    return Dataset(label=EVAL_SET if is_being_built(call) else "", length=length, **fields)
