"""A plug-in that notes, in the log folder, which fields each event has. A field that could be changed is its bug."""

import json
import os
from collections.abc import MutableMapping, MutableSequence, MutableSet
from types import MappingProxyType

import rlguard
from rlguard.events import Field

_LIVE = ("model", "reference_model", "reward_models", "tokenizer")


def _is_frozen(value):
    if isinstance(value, (tuple, MappingProxyType)):
        return all(map(_is_frozen, value if isinstance(value, tuple) else value.values()))
    return not isinstance(value, (MutableMapping, MutableSequence, MutableSet)) and not hasattr(value, "__setitem__")


def note(event):
    kind = type(event)
    fields = {name: getattr(event, name) for name in dir(kind) if isinstance(getattr(kind, name), Field)}
    seen = {
        "event": kind.__name__,
        "has": [name for name, value in fields.items() if value is not None],
        "changeable": [name for name, value in fields.items() if name not in _LIVE and not _is_frozen(value)],
        "number": fields.get("number"),
        "lr": (fields.get("optimizer") or {}).get("lr"),
    }
    with open(os.path.join(os.environ["RLGUARD_LOG_DIR"], f"spy-{os.getpid()}.txt"), "a") as file:
        print(json.dumps(seen), file=file)


for _event in (rlguard.Setup, rlguard.Tokens, rlguard.Rollouts, rlguard.Step):
    rlguard.rule(f"spy/{_event.__name__.lower()}", on=_event)(note)
