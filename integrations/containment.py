"""Puts a bug into each real hook and check, in a real run. The run must end with the bits that it has unguarded."""

import contextlib
import dataclasses
import sys
from types import FunctionType
from unittest import mock

from integrations import proof
from rlguard.patch import registry
from rlguard.patch.guard import ATTEMPT, NOT_OURS, RUN, only_declares
from rlguard.rules import catalogue


class Bug(Exception):
    pass


def fails_before(body):
    def broken(call):
        raise Bug

    return broken


def fails_after(body):
    """The real hook runs up to the original, so it is left with its `with` blocks open."""

    def broken(call):
        steps = body(call) or (nothing for nothing in ())  # a plain function has already done all its work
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

    # A hook that looks for its caller passes over rlguard's own frames, and this must count as one.
    return FunctionType(broken.__code__, globals() | {"__name__": "rlguard.broken"}, closure=broken.__closure__)


def _raise_bug(*_):
    raise Bug


def break_each_hook(packages, actions, errors, *, alone):
    """Return the names of those packages' attached hooks that none of the actions reaches."""
    bindings = [each for package in packages for each in registry.bindings_of(package)]
    done = set()
    for action in actions:
        bare, reached = action(), _reached_by(action, bindings)
        for failing in (fails_before, fails_after):
            waiting = {hook: guard for hook, guard in reached.items() if hook not in done}
            while waiting:
                # A guard stands down as a whole, so a run can show a bug in only one of its hooks.
                chosen = {guard: hook for hook, guard in waiting.items()}
                failed = [] if alone else _break_hooks(chosen, failing, action, bare, errors)
                if not failed:
                    hook, guard = next(iter(waiting.items()))
                    failed = _break_hooks({guard: hook}, failing, action, bare, errors)
                    assert failed, f"{hook.name} {failing.__name__}: the bug was never reached"
                waiting = {hook: guard for hook, guard in waiting.items() if hook not in failed}
        done.update(reached)
    attached = {each.hook for each in bindings if each.state == "active" and each.hook.body is not only_declares}
    return {hook.name for hook in attached - done}


def _reached_by(action, bindings):
    """Return each hook that runs, with its guard."""
    run = proof.guarded(lambda: (action(), {each.hook: each.unit for each in bindings if each.calls.count}))
    assert not isinstance(run.result, proof.Crash) and not run.printed, run
    return run.result[1]


def _break_hooks(hooks_by_guard, failing, action, bare, errors):
    """Return the hooks whose bug was reached. Some run only while another guard is at work."""
    failed = []

    def observed():
        result = action()
        failed.extend(hook for guard, hook in hooks_by_guard.items() if guard.failure)
        return result

    with contextlib.ExitStack() as patches:
        for hook in hooks_by_guard.values():
            patches.enter_context(mock.patch.multiple(hook, body=failing(hook.body), fast_path=_raise_bug))
        run = proof.guarded(observed)
    _assert_contained(run, bare, errors, len(failed), [failing.__name__, *(each.name for each in failed)])
    return failed


def break_each_check(action, errors, *, alone):
    """Return the rules of the checks that the action reaches."""
    reached = {}

    def spy_on(check):
        return dataclasses.replace(check, find=lambda *_: reached.setdefault(check, ()))

    with mock.patch.object(catalogue, "CHECKS", [spy_on(each) for each in catalogue.CHECKS]):
        proof.guarded(action)
    bare = action()
    for broken in [[check] for check in reached] if alone else [reached]:
        checks = [dataclasses.replace(each, find=_raise_bug) if each in broken else each for each in catalogue.CHECKS]
        with mock.patch.object(catalogue, "CHECKS", checks):
            _assert_contained(proof.guarded(action), bare, errors, len(broken), [each.rule.name for each in broken])
    return {check.rule.name for check in reached}


def break_each_function(action, errors, *, modules, spared):
    """`rlguard.Run` has no hooks, so the bug goes into each function of these modules. Return those reached."""
    reached = {}
    proof.guarded(_traced(action, modules, reached.setdefault))
    bare, names = action(), [name for name in reached if name not in spared]
    for name in names:
        run = proof.guarded(_traced(action, modules, lambda called, name=name: called == name and _raise_bug()))
        _assert_contained(run, bare, errors, 1, name)
    return set(names)


def _traced(action, modules, on_call):
    """Python stops tracing at the first exception from `on_call`."""

    def trace(frame, *_):
        module, name = frame.f_globals.get("__name__", ""), frame.f_code.co_name
        if module.startswith(modules) and not name.startswith("<"):
            on_call(f"{module.rpartition('.')[2]}.{name}")

    def traced():
        sys.settrace(trace)
        try:
            return action()
        finally:
            sys.settrace(None)

    return traced


def _assert_contained(run, bare, errors, bugs, label):
    assert proof.bits(run.result) == proof.bits(bare), (label, run.result)
    assert [type(error) for error in errors] == [Bug] * bugs, (label, errors)
    # Guards on one function have the same line, which is said once.
    assert min(bugs, 1) <= len(run.printed) <= bugs, (label, run.printed)
    assert all("stands down" in line for line in run.printed), (label, run.printed)
    errors.clear()
