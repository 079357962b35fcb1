"""Hands an event to the rules that check it. A rule with a bug stands down alone."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence

from rlguard.core import causes, limits, own_checks, own_rules, plugins, policy, rehearsal, settings, signals
from rlguard.core.host import Host
from rlguard.events import Event, FieldFailed
from rlguard.output import log, record
from rlguard.rules import catalogue
from rlguard.rules.base import Check, Fault, Rule, Verified, Withdrawn
from rlguard.rules.repairs import Edits, Remedy, Repair

Remedies = Mapping[Remedy, Callable[[Sequence[int]], Edits]]

_broken: set[Check] = set()
_by_event: dict[type[Event], tuple[object, object, list[Check]]] = {}
"""Going through all checks would cost a small model's step more than the few that apply."""


def rules_for(events: Iterable[type[Event]], supplied: Sequence[str]) -> list[Rule]:
    return [check.rule for check in catalogue.CHECKS if check.event in events and check.needs in ("", *supplied)]


def dispatch(event: Event, remedies: Remedies, scene: policy.Scene) -> bool:
    """True if a repair was applied."""
    if settings.REHEARSAL_FOLDER:
        rehearsal.see(event)
    active, repaired = settings.active, False
    if active is not plugins.loaded_under:
        plugins.load(scene.host)
    if active and active.max_loss and (rows := getattr(event, "rows", None)):
        limits.enforce(rows, active, scene)
    for check in _switched_on(type(event), catalogue.CHECKS, active):
        if (check.needs and check.needs not in event._given) or check in _broken:
            continue
        for found in _find(check, event, scene):
            if isinstance(found, Verified):
                record.write("verified", run=scene.run.number, rule=check.rule.name, text=found.text, scope=found.scope)
            elif isinstance(found, Withdrawn):
                causes.withdraw(check.rule.name, found.symptom, scene.run, scene.host)
            else:
                repaired |= policy.judge(_completed(found, event, remedies), scene)
    if own := own_rules.listening(type(event)):
        own_checks.dispatch(event, own, scene)
    return repaired


def has_other_readers(events: Iterable[type[Event]], active: settings.Settings, host: Host) -> bool:
    """Whether these events are needed although all of rlguard's rules on them are off."""
    plugins.load(host)
    return any(own_rules.listening(each) or (active.max_loss and hasattr(each, "rows")) for each in events)


def reset() -> None:
    _broken.clear()


def _switched_on(kind: type[Event], checks: Sequence[Check], active: settings.Settings | None) -> list[Check]:
    known = _by_event.get(kind)
    if known is None or known[0] is not checks or known[1] is not active:
        chosen = [check for check in checks if check.event is kind and active and active.is_on(check.rule.name)]
        known = _by_event[kind] = checks, active, chosen
    return known[2]


def _find(check: Check, event: Event, scene: policy.Scene) -> list[Fault | Verified | Withdrawn]:
    try:
        memory = [scene.run.memory(check, check.remembers)] if check.remembers else []
        return list(check.find(event, *memory))
    except FieldFailed:
        raise
    except Exception as error:
        signals.pass_on(error)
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
