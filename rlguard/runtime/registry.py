"""Loads a framework's guards when it is first imported, and attaches each when its module has run."""

import functools
import importlib
import os
import pkgutil
import sys
from types import ModuleType

from rlguard import guards
from rlguard.runtime import agent
from rlguard.runtime.binding import Binding
from rlguard.runtime.guard import Guard

_loaded: dict[str, list[Binding]] = {}
_armed: set[str] = set()


def bindings_of(package: str) -> list[Binding]:
    if package not in _loaded:
        declared = [(guard, target) for guard in _guards_in(guards.PACKAGES[package]) for target in guard.targets]
        _loaded.setdefault(package, [Binding(*pair) for pair in declared if pair[1].package == package])
    return _loaded[package]


def find(package: str, name: str) -> Binding:
    return next(binding for binding in bindings_of(package) if binding.name == name)


def every_loaded_binding() -> list[Binding]:
    return [binding for bindings in list(_loaded.values()) for binding in bindings]


def arm(package: str, late: bool) -> None:
    """Watch the package's target modules, and attach to those that are already there."""
    _armed.add(package)
    for binding in bindings_of(package):
        name = binding.target.module
        agent.watch.names.add(name)
        if sys.modules.get(name) is not None and not agent.watch.defer_if_unfinished(name):
            binding.attach(sys.modules[name], late)


def loaded(module: ModuleType, name: str, late: bool) -> None:
    for package in list(_armed):
        for binding in bindings_of(package):
            wanted = binding.target.module
            if wanted == name and not late:
                binding.attach(module, late)
            elif wanted.startswith(f"{name}.") and name == package and not _exists(module, wanted):
                binding.module_is_missing()


def reset() -> None:
    for binding in every_loaded_binding():
        binding.reset()


@functools.cache
def _guards_in(home: str) -> list[Guard]:
    modules = [importlib.import_module(home)]
    for found in pkgutil.iter_modules(getattr(modules[0], "__path__", []), f"{home}."):
        modules.append(importlib.import_module(found.name))
    return [value for module in modules for value in vars(module).values() if isinstance(value, Guard)]


def _exists(package: ModuleType, name: str) -> bool:
    """Whether a submodule is on disk, found without importing its parents."""
    parents = name.split(".")[1:-1]
    finders = [pkgutil.get_importer(os.path.join(root, *parents)) for root in getattr(package, "__path__", [])]
    return name in sys.modules or any(finder and finder.find_spec(name) for finder in finders)


def _restart_counts() -> None:
    for binding in every_loaded_binding():
        binding.calls.restart()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_restart_counts)
