import os
import sys

import pytest
from hypothesis import settings

import rlguard
from rlguard import agent, supported
from rlguard.core import own_rules
from rlguard.core import settings as rlguard_settings
from rlguard.output import log
from rlguard.patch import registry
from rlguard.patch.guard import only_declares
from tests import toy

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=100)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def fresh_agent(monkeypatch):
    for name in (*rlguard_settings.VARIABLES, "RANK"):
        monkeypatch.delenv(name, raising=False)
    variables = dict(os.environ)
    yield
    rlguard.uninstall()
    own_rules._declared.clear()
    registry._loaded.clear()
    registry._armed.clear()
    os.environ.clear()
    os.environ.update(variables)


@pytest.fixture(autouse=True)
def contained(monkeypatch):
    """Errors that rlguard contained. One that a test does not take out of this list fails the test."""
    errors = []
    describe = log.describe_bug
    monkeypatch.setattr(log, "describe_bug", lambda error: errors.append(error) or describe(error))
    yield errors
    if errors:
        raise errors[0]


@pytest.fixture
def packages(tmp_path, monkeypatch):
    """Writes importable modules: packages({"a.b": source})."""
    root = tmp_path / "packages"
    root.mkdir()
    monkeypatch.syspath_prepend(root)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    written = set()

    def write(modules):
        toy.write_modules(root, modules)
        for name in modules.keys() & sys.stdlib_module_names:  # a guard has a target there too
            monkeypatch.delitem(sys.modules, name, raising=False)
        written.update(name.partition(".")[0] for name in modules)
        return root

    yield write
    for name in [name for name in sys.modules if name.partition(".")[0] in written]:
        del sys.modules[name]


@pytest.fixture
def set_hooks(monkeypatch):
    """Puts one function in the place of these bindings' hooks, and has each run on any call of its target."""

    def replace(bindings, body):
        for binding in (each for each in bindings if each.hook.body is not only_declares):
            monkeypatch.setattr(binding.hook, "body", body)
            monkeypatch.setattr(binding.hook, "inner", False)
            monkeypatch.setattr(binding.hook, "fast_path", None)
            monkeypatch.setattr(binding.hook, "needs_memory", "")
            monkeypatch.setattr(binding.hook, "run_of", None)
            monkeypatch.setattr(binding.hook, "users_code", None)

    return replace


@pytest.fixture
def toyrl(packages, monkeypatch):
    """A framework of a few lines, with guards of its own, not yet imported."""
    monkeypatch.setitem(supported.PACKAGES, "toyrl", "tests.toy")
    monkeypatch.setattr(agent.watch, "names", {*agent.watch.names, "toyrl"})
    return packages(toy.MODULES)
