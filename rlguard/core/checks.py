"""Chooses the checks for an event, and runs each. One that has a bug stands down alone."""

from collections.abc import Iterable, Sequence

from rlguard.core import own_rules, plugins, settings, signals
from rlguard.core.channel import Channel
from rlguard.core.run_state import RunState
from rlguard.events import Event, FieldFailed, Step
from rlguard.output import log, record
from rlguard.rules import catalogue
from rlguard.rules.base import Check, Fault, Rule, Verified, Withdrawn

_chosen: dict[type[Event], tuple[tuple[object, ...], list[Check]]] = {}
"""For each kind of event: its checks, and what they were chosen under. Choosing anew would slow a small model."""


def rules_on(events: Iterable[type[Event]]) -> list[Rule]:
    """Return rlguard's own rules that check any of these events."""
    return [check.rule for check in catalogue.CHECKS if check.event in events]


def on(kind: type[Event], active: settings.Settings) -> list[Check]:
    """Return the checks of this kind of event whose rules are on."""
    circumstances = (active, catalogue.CHECKS, own_rules.edition)
    if (known := _chosen.get(kind)) is None or known[0] != circumstances:
        declared = [*(each for each in catalogue.CHECKS if each.event is kind), *own_rules.checks_of(kind)]
        known = _chosen[kind] = circumstances, [each for each in declared if active.is_on(each.rule.name)]
    return known[1]


def want_every_step() -> bool:
    """Return False if each check of a Step is only after faults, so that a further sound one need not be made."""
    active = settings.active
    if active is None or active is not plugins.loaded_under:
        return True
    return not all(check.only_faults for check in on(Step, active))


def run(check: Check, event: Event, state: RunState) -> Sequence[Fault | Verified | Withdrawn]:
    """Return what the check finds, and count the event's part of the run as checked.

    A check that has failed, or lacks a field that it needs, stands aside.
    """
    if check.failure or not event._given.keys() >= check.needs:
        return ()
    try:
        if check.remembers is None:
            found = list(check.find(event))
        else:
            if check not in state.memories:
                state.memories[check] = check.remembers()
            found = list(check.find(event, state.memories[check]))
    except (Exception, SystemExit) as error:
        signals.pass_on(error)
        _stand_down(check, error, state.channel)
        return ()
    state.coverage.checked(event.parts, check.rule.name)
    return found


def has_other_readers(events: Iterable[type[Event]], active: settings.Settings, channel: Channel) -> bool:
    """Return whether these events are needed although all of rlguard's rules on them are off."""
    plugins.load(channel)
    return any(own_rules.checks_of(each) or (active.max_loss and hasattr(each, "rows")) for each in events)


def reset() -> None:
    for check in catalogue.CHECKS:
        check.failure = ""


def _stand_down(check: Check, error: BaseException, channel: Channel) -> None:
    name = check.rule.name
    if isinstance(error, FieldFailed):
        check.failure = f"rlguard could not work out its event's {error}: {log.describe_bug(error.origin)}"
    else:
        check.failure = own_rules.describe_failure(error) if check.rule.is_the_users else log.describe_bug(error)
    record.failure(name, check.failure, rules=[name])
    # A user's rule is likely to fail alike in every process, so only one of them says so.
    text = f"the rule {name} stands down and the run goes on without it: {check.failure}"
    log.notice(text, channel if check.rule.is_the_users else None)
