"""Hands an event to the rules that check it. A rule with a bug stands down alone."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence

from rlguard.events import Event, FieldFailed
from rlguard.rules import catalogue
from rlguard.rules.base import Check, Fault, Rule, Verified
from rlguard.rules.repairs import Edits, Remedy, Repair
from rlguard.runtime import log, policy, record, settings

Remedies = Mapping[Remedy, Callable[[Sequence[int]], Edits]]

_broken: set[Check] = set()


def rules_for(events: Iterable[type[Event]], supplied: Sequence[str]) -> list[Rule]:
    return [check.rule for check in catalogue.CHECKS if check.event in events and check.needs in ("", *supplied)]


def dispatch(event: Event, remedies: Remedies, scene: policy.Scene) -> bool:
    """True if a repair was applied."""
    repaired, kind, active = False, type(event), settings.active
    for check in catalogue.CHECKS:
        if check.event is not kind or (check.needs and check.needs not in event._given) or check in _broken:
            continue
        for found in _find(check, event, scene) if active and active.is_on(check.rule.name) else ():
            if isinstance(found, Verified):
                record.write("verified", run=scene.run.number, rule=check.rule.name, text=found.text, scope=found.scope)
            else:
                repaired |= policy.judge(_completed(found, event, remedies), scene)
    return repaired


def reset() -> None:
    _broken.clear()


def _find(check: Check, event: Event, scene: policy.Scene) -> list[Fault | Verified]:
    try:
        memory = [scene.run.memory(check, check.remembers)] if check.remembers else []
        return list(check.find(event, *memory))
    except FieldFailed:
        raise
    except Exception as error:
        _broken.add(check)
        name, reason = check.rule.name, log.describe_bug(error)
        record.write("guard", id=name, target=name, rules=[name], state="failed", reason=reason, calls=0)
        log.notice(f"the rule {name} stands down and the run goes on without it: {reason}")
        return []


def _completed(fault: Fault, event: Event, remedies: Remedies) -> Fault:
    repair, request = None, fault.request
    if request and request.remedy in remedies:
        repair = Repair(functools.partial(remedies[request.remedy], request.rows), request.done)
    return dataclasses.replace(fault, repair=repair, users_code=fault.users_code or event.users_code)
