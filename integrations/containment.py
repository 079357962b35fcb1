"""Puts a bug into each real guard and check in turn, in a real run."""

import dataclasses
from unittest import mock

from integrations import proof
from rlguard.patch import registry
from rlguard.patch.guard import ATTEMPT, NOT_OURS, RUN
from rlguard.rules import catalogue

_ONCE_A_PROCESS = "torch.roll_call.process_group"
"""A process keeps its group from one run to the next. tests/test_containment.py breaks this hook on a stub."""


class Bug(Exception):
    pass


def fails_before(body):
    def broken(call):
        raise Bug
        yield

    return broken


def fails_after(body):
    """The real hook runs up to the original, so it is left with its `with` blocks open."""

    def broken(call):
        steps = body(call)
        step = next(steps, RUN)
        try:
            while step not in (RUN, ATTEMPT, NOT_OURS):
                step = steps.send((yield step))
        except StopIteration:
            step = RUN
        try:
            yield step
            raise Bug
        finally:
            steps.close()

    return broken


def _raise_bug(*_):
    raise Bug


def hooks_that_ran(package):
    return {binding.hook: None for binding in registry.bindings_of(package) if binding.calls.count}


def break_each_hook(package, actions, errors):
    """Returns the names of the attached hooks that none of the actions reaches."""
    done = set()
    for action in actions:
        bare = action()
        reached = proof.guarded(lambda action=action: (action(), hooks_that_ran(package))).result[1]
        for hook in (hook for hook in reached if hook not in done):
            for failing in (fails_before, fails_after):
                with mock.patch.multiple(hook, body=failing(hook.body), fast_path=_raise_bug):
                    _assert_contained(action, bare, errors, f"{hook.name} {failing.__name__}")
        done.update(reached)
    attached = {binding.hook for binding in registry.bindings_of(package) if binding.state == "active"}
    return {hook.name for hook in attached - done} - {_ONCE_A_PROCESS}


def break_each_check(action, errors):
    """Those that the action reaches. Returns their rules."""
    reached = {}

    def spy_on(check):
        return dataclasses.replace(check, find=lambda *_: reached.setdefault(check, ()))

    with mock.patch.object(catalogue, "CHECKS", [spy_on(each) for each in catalogue.CHECKS]):
        proof.guarded(action)
    bare = action()
    for check in reached:
        checks = [dataclasses.replace(each, find=_raise_bug) if each is check else each for each in catalogue.CHECKS]
        with mock.patch.object(catalogue, "CHECKS", checks):
            _assert_contained(action, bare, errors, check.rule.name)
    return {check.rule.name for check in reached}


def _assert_contained(action, bare, errors, label):
    run = proof.guarded(action)
    assert proof.bits(run.result) == proof.bits(bare), (label, run.result)
    assert len(run.printed) == 1 and "stands down" in run.printed[0], (label, run.printed)
    assert [type(error) for error in errors] == [Bug], (label, errors)
    errors.clear()
