"""Hands an event to the users' rules. One with a bug stands down alone."""

import functools
from typing import Any

from rlguard.core import own_rules, policy, runs, signals
from rlguard.events import Event, FieldFailed, ReadOnly, Step
from rlguard.output import log
from rlguard.rules.base import Fault

_GAP = ("log_prob_gap", "absolute_gap")


def dispatch(event: Event, rules: list[own_rules.OwnRule], scene: policy.Scene) -> None:
    if isinstance(event, Step):
        event = _with_the_gap(event, scene)
    for rule in rules:
        if not rule.needs or rule.needs in event._given:
            # Each gets its own copy, so that not even a write to its __dict__ reaches another rule.
            for fault in _find(rule, type(event)(**{name: _reader(event, name) for name in event._given}), scene):
                policy.judge(fault, scene)


def _reader(event: Event, name: str) -> Any:
    return functools.partial(getattr, event, name)


def _with_the_gap(step: Step, scene: policy.Scene) -> Step:
    """It is measured once for a generation batch, often in another process than the one that takes the steps."""
    board = scene.host.board
    latest: dict[str, Any] = (runs.of(None) if board else scene.run).memory(_GAP, dict)
    if "gradient_norm" not in step._given:
        latest.update({name: getattr(step, name) for name in _GAP})
        if board:
            board.put("gap", latest)
        return step

    def read(name: str) -> float | None:
        gap: float | None = ((board and board.get("gap")) or latest).get(name)
        return gap

    return Step(**{**{name: functools.partial(read, name) for name in _GAP}, **step._given})


def _find(rule: own_rules.OwnRule, event: Event, scene: policy.Scene) -> list[Fault]:
    try:
        return rule.find(event)
    except FieldFailed as error:
        signals.pass_on(error)
        rule.failure = f"rlguard could not work out its event's {error}: {log.describe_bug(_root(error))}"
    except (own_rules.Misuse, ReadOnly) as error:
        rule.failure = ", at ".join(filter(None, [str(error), log.users_place(error)]))
    except (Exception, SystemExit) as error:  # type and place only, as its text may quote training data
        signals.pass_on(error)
        rule.failure = f"{type(error).__name__} at {log.users_place(error) or 'its call'}, a bug in that rule"
    rule.note(rule.calls.count)
    scene.host.notice(f"the rule {rule.name} stands down and the run goes on without it: {rule.failure}")
    return []


def _root(error: BaseException) -> BaseException:
    return _root(error.__cause__) if isinstance(error, FieldFailed) and error.__cause__ else error
