"""A bug in any guard costs one warning, and the original runs once with its input intact."""

import asyncio

import pytest

import rlguard
from rlguard import guards
from rlguard.rules import identical_pair
from rlguard.runtime import patching, registry
from rlguard.runtime.guard import ATTEMPT, RUN
from tests import stubs


def breaks_at_once(call):
    raise RuntimeError("a secret")
    yield


def breaks_after_changing_the_input(call):
    call["payload"] = "changed"
    yield None
    raise RuntimeError("a secret")


def breaks_in_its_repair(call):
    def drop():
        call["payload"] = "changed"
        raise RuntimeError("a secret")

    yield identical_pair.check([0], 1, limit=1, setting="", drop=drop)


def breaks_after_changing_the_result(call):
    yield RUN
    call.returns("changed")
    raise RuntimeError("a secret")


def passes(call):
    yield RUN


@pytest.mark.parametrize("package", guards.PACKAGES)
@pytest.mark.parametrize(
    "broken", [breaks_at_once, breaks_after_changing_the_input, breaks_in_its_repair, breaks_after_changing_the_result]
)
def test_every_guard_in_turn(packages, contained, capsys, package, broken):
    packages(stubs.modules_for(package))
    rlguard.install()
    stubs.import_all(package)
    bindings = registry.bindings_of(package)
    for binding in bindings:
        binding.check = passes
    for binding in bindings:
        binding.check = broken
        payload = ["intact"]
        for _ in range(2):
            result, runs = stubs.call(binding, payload)
            assert result == runs == [["intact"]] and runs[0] is payload
        assert binding.status().state == "failed"
        assert len(contained) == 1
        contained.clear()
    warnings = capsys.readouterr().err
    assert "secret" not in warnings
    assert all(warnings.count(f"{binding.target.path} stands down") >= 1 for binding in bindings)
    assert len(warnings.splitlines()) <= len(bindings)
    assert rlguard.findings() == []


@pytest.fixture
def core(toyrl):
    rlguard.install()
    from toyrl import core

    return core


def set_check(check):
    for binding in registry.bindings_of("toyrl"):
        binding.check = check


def test_a_guard_that_breaks_on_the_frameworks_exception_lets_it_through(core, contained):
    def check(call):
        yield ATTEMPT
        call.returns(0)
        raise RuntimeError

    set_check(check)
    with pytest.raises(TypeError):
        core.total(["text"])
    assert core.RAN == [["text"]]
    assert contained.pop()


def test_a_broken_guard_on_a_coroutine(core, contained):
    set_check(breaks_after_changing_the_result)
    assert asyncio.run(core.total_later([1, 2])) == 3
    assert contained.pop()


@pytest.mark.parametrize("error", [KeyboardInterrupt, KeyError])
def test_a_guards_clean_up_runs_when_the_original_raises(core, error):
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
