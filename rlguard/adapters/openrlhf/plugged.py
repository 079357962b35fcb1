"""Compares the sources of rewards that OpenRLHF's command names with the one that will score."""

import itertools
import os
import sys
from pathlib import Path
from typing import Any

from rlguard.adapters import _callers
from rlguard.adapters.openrlhf._flags import flag, value
from rlguard.events import Plugged, Reason
from rlguard.patch.guard import Call, Target, guard

_URL, _AGENT, _MODEL = "reward.remote_url", "train.agent_func_path", "reward.model_name_or_path"


@guard(Target("openrlhf.trainer.ray.vllm_engine:create_vllm_engines", "0.8.11"), emits=[Plugged])
def engines_start(call: Call) -> None:
    frame = _callers.nearest(call)
    args = frame.f_locals.get("args") if frame else None
    agent, urls = value(args, _AGENT), value(args, _URL)
    if agent:
        # An agent may load the same file, or ask the same server, by itself.
        source = Path(agent).read_text(errors="replace") if os.path.isfile(agent) else None
        given = _as_typed(_URL)
        reached = [each for each in given if source is None or Path(each).stem in source]
        reason = Reason(f"{flag(_AGENT)} takes its place, and the agent gives the rewards", "call it from the agent")
        _announce(call, "reward function", _URL, given, reached, reason)
    elif isinstance(urls, list) and urls[0].endswith(".py"):
        reason = Reason("only the first of several files is loaded", "add their scores up in one reward_func")
        _announce(call, "reward function", _URL, urls, urls[:1], reason)
    if urls and (model := value(args, _MODEL)) and model != value(args, "critic.model_name_or_path"):
        reason = Reason(f"{flag(_AGENT if agent else _URL)} takes its place", "give only one of the two")
        _announce(call, "reward model", _MODEL, [model], [], reason)


def _as_typed(setting: str) -> list[str]:
    """The command has overwritten the value by now."""
    words = [part for word in sys.argv for part in (word.split("=", 1) if word.startswith("--") else [word])]
    values = [after for before, after in itertools.pairwise(words) if before == flag(setting)]
    return values[-1].split(",") if values else []


def _announce(call: Call, noun: str, setting: str, given: list[str], reached: Any, reason: Reason) -> None:
    for each in given:
        call.emit(Plugged(noun=noun, given={flag(setting): each}, reached=reached, why_not=reason))
