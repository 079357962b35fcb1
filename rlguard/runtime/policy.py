"""Decides what happens to a fault, and does it."""

import contextlib
import functools
import logging
from collections.abc import Iterator

from rlguard.rules.base import Fault, Rule
from rlguard.runtime import agent, ledger, log
from rlguard.runtime.errors import GuardError
from rlguard.runtime.settings import Settings

_collected: list[Fault] | None = None


def is_on(rule: Rule) -> bool:
    return agent.settings is not None and agent.settings.rules.get(rule.name) != "off"


def action_for(fault: Fault, settings: Settings) -> str:
    default = fault.default or fault.rule.default
    if default == "fix" and fault.repair is None:
        default = "warn"
    chosen = settings.rules.get(fault.rule.name)
    if chosen == "fix":
        return "fix" if fault.repair else default
    if chosen:
        return chosen
    if settings.mode == "warn":
        return "warn"
    if settings.mode == "strict" and default == "fix" and not fault.rule.lossless:
        return "raise"
    return default


def judge(fault: Fault, place: str) -> bool:
    """Repair, warn or raise. True if repaired."""
    settings = agent.settings
    action = action_for(fault, settings) if settings else "off"
    if action == "off":
        return False
    outcome = "stopped the run" if action == "raise" else "none; nothing was changed"
    if action == "fix" and fault.repair:
        fault.repair.apply()
        outcome = fault.repair.done
    message = functools.partial(_message, fault, place, outcome)  # a repeat needs none
    routine = fault.routine and action != "raise"
    if _collected is not None:
        _collected.append(fault)
    elif ledger.enter(fault, place, action, message, routine):
        log.emit(logging.DEBUG if routine else logging.ERROR if action == "raise" else logging.WARNING, message())
    if action == "raise":
        raise GuardError(message(), rule=fault.rule.name)
    return action == "fix"


@contextlib.contextmanager
def collecting() -> Iterator[list[Fault]]:
    """Hand the faults, with all their rows, to the caller instead of the log."""
    global _collected
    faults: list[Fault] = []
    _collected = faults
    try:
        yield faults
    finally:
        _collected = None


def _message(fault: Fault, place: str, outcome: str) -> str:
    lines = {
        "where": "; ".join(filter(None, [place, fault.where, fault.rows_text])),
        "cause": fault.cause,
        "action": outcome,
        "fix": fault.fix,
        "more": f"rlguard explain {fault.rule.name}",
    }
    body = [f"  {label + ':':<8}{text}" for label, text in lines.items()]
    return "\n".join(log.printable(line) for line in [f"rlguard[{fault.rule.name}]: {fault.what}", *body])
