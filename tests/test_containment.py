"""A bug in any guard costs one warning, and the original runs once with its input intact."""

import asyncio

import pytest

import rlguard
from rlguard import supported
from rlguard.patch import patching, registry
from rlguard.patch.guard import ATTEMPT, RUN
from tests import stubs


def breaks_at_once(call):
    raise RuntimeError("a secret")
    yield


def assigns_an_argument(call):
    call["payload"] = "changed"
    yield None


def assigns_the_result(call):
    yield RUN
    call.result = "changed"


def breaks_after_describing_changes(call):
    call.with_arguments(payload="changed")
    yield RUN
    call.with_result("changed")
    raise RuntimeError("a secret")


def passes(call):
    yield RUN


@pytest.mark.parametrize("package", supported.PACKAGES)
@pytest.mark.parametrize(
    "broken", [breaks_at_once, assigns_an_argument, assigns_the_result, breaks_after_describing_changes]
)
def test_a_bug_in_the_place_of_any_hook_costs_one_warning(packages, set_hooks, contained, capsys, package, broken):
    packages(stubs.modules_for(package))
    set_hooks(stubs.bindings_around(package), passes)
    for binding in stubs.wrapped_in(package):
        rlguard.install()
        stubs.import_all(package)
        set_hooks([binding], broken)
        payload = ["intact"]
        for _ in range(2):
            result, runs = stubs.call(binding, payload)
            assert result == runs == [["intact"]] and runs[0] is payload
        assert binding.status().state == "failed"
        (warning,) = capsys.readouterr().err.splitlines()
        assert f"{binding.target.path} stands down" in warning and "secret" not in warning
        assert rlguard.findings() == []
        contained.pop()
        set_hooks([binding], passes)
        rlguard.uninstall()


@pytest.mark.parametrize("package", supported.PACKAGES)
def test_every_hook_in_turn_meets_a_call_that_it_cannot_read(packages, monkeypatch, contained, package):
    """Here the real hooks run, on stubs whose arguments are all None. integrations/ breaks them in real runs."""
    packages(stubs.modules_for(package))
    for binding in stubs.wrapped_in(package):
        for option, value in {"inner": False, "needs_memory": "", "fast_path": None}.items():
            monkeypatch.setattr(binding.hook, option, value)
        rlguard.install("warn")
        stubs.import_all(package)
        payload = ["intact"]
        result, runs = stubs.call(binding, payload)
        assert result == runs == [["intact"]] and runs[0] is payload, binding.name
        assert binding.status().calls == 1, binding.name
        rlguard.uninstall()
    contained.clear()


@pytest.fixture
def core(toyrl):
    rlguard.install()
    from toyrl import core

    return core


@pytest.fixture
def set_check(core, set_hooks):
    return lambda check: set_hooks(registry.bindings_of("toyrl"), check)


@pytest.mark.parametrize(("glance", "looks"), [(lambda *_: True, 1), (lambda *_: False, 2), (lambda *_: 1 / 0, 2)])
def test_a_hook_that_waits_for_a_crash(core, set_check, monkeypatch, glance, looks):
    errors = []

    def check(call):
        yield ATTEMPT
        errors.append(type(call.error))

    set_check(check)
    for binding in registry.bindings_of("toyrl"):
        monkeypatch.setattr(binding.hook, "fast_path", glance)
    assert core.total([1, 2]) == 3
    with pytest.raises(TypeError):
        core.total(["text"])
    assert (len(errors), errors[-1]) == (looks, TypeError)
    assert core.RAN == [[1, 2], ["text"]]
    assert max(each.calls for each in rlguard.status()) == 2


def test_a_glance_may_ask_for_the_result(core, set_check, monkeypatch, contained):
    results = []
    set_check(passes)
    for keep in (results.append, lambda _: 1 / 0):
        for binding in registry.bindings_of("toyrl"):
            monkeypatch.setattr(binding.hook, "fast_path", lambda *_, keep=keep: keep)
        assert core.total([1, 2]) == 3
    assert results == [3] and isinstance(contained.pop(), ZeroDivisionError)


def test_a_guard_that_breaks_on_the_frameworks_exception_lets_it_through(core, set_check, contained):
    def check(call):
        yield ATTEMPT
        raise RuntimeError

    set_check(check)
    with pytest.raises(TypeError):
        core.total(["text"])
    assert core.RAN == [["text"]]
    assert contained.pop()


def test_a_broken_guard_on_a_coroutine(core, set_check, contained):
    set_check(assigns_the_result)
    assert asyncio.run(core.total_later([1, 2])) == 3
    assert contained.pop()


@pytest.mark.parametrize("error", [KeyboardInterrupt, KeyError])
def test_a_guards_clean_up_runs_when_the_original_raises(core, set_check, error):
    cleaned = []

    def check(call):
        try:
            yield RUN
        finally:
            cleaned.append(True)

    def rows():
        raise error
        yield

    set_check(check)
    with pytest.raises(error):
        core.total(rows())
    assert cleaned == [True]


@pytest.mark.parametrize(("module", "name"), [(patching, "replace"), (registry, "arm")])
def test_a_bug_in_attaching_does_not_break_the_import(toyrl, monkeypatch, contained, capsys, module, name):
    rlguard.install()
    monkeypatch.setattr(module, name, lambda *args, **kwargs: 1 / 0)
    from toyrl.core import total

    assert total([5, -1]) == 4
    assert "ZeroDivisionError" in capsys.readouterr().err
    contained.clear()
