"""Loads a framework's guards when it is first imported, and attaches each when its module has run."""

import copyreg
import functools
import importlib
import os
import pkgutil
import sys
from types import ModuleType

from rlguard import supported
from rlguard.core import checks, own_rules, plugins, run
from rlguard.output import dashboard, evidence
from rlguard.patch import copies, patching, releases
from rlguard.patch.binding import Binding, Unit
from rlguard.patch.guard import Guard
from rlguard.patch.host import Host
from rlguard.patch.targets import Target
from rlguard.patch.watch import ImportWatch

_LATE = "installed late: a reference that an object stored before install() is not guarded"

_loaded: dict[str, list[Binding]] = {}
_armed: set[str] = set()


def bindings_of(package: str) -> list[Binding]:
    if package not in _loaded:
        guards = [each for each in _declared_in(supported.PACKAGES[package]) if isinstance(each, Guard)]
        units = [Unit(guard, package, _host_of(package)) for guard in guards]
        _loaded.setdefault(package, [binding for unit in units for binding in unit.bindings])
    return _loaded[package]


def find(package: str, name: str) -> Binding:
    return next(binding for binding in bindings_of(package) if binding.name == name)


def arm(package: str, watch: ImportWatch, late: bool) -> None:
    """Watch the package's target modules, and attach to those that are already there."""
    _armed.add(package)
    for name in dict.fromkeys([*(each.target.module for each in bindings_of(package)), *_base_of_copies(package)]):
        watch.names.add(name)
        if sys.modules.get(name) is not None and not watch.defer_if_unfinished(name):
            _attach(package, sys.modules[name], name, late)
    _host_of(package).channel.join()


def arm_late(package: str, watch: ImportWatch) -> None:
    arm(package, watch, late=True)
    _note_missing_modules(package, sys.modules[package])


def loaded(module: ModuleType, name: str) -> None:
    for package in list(_armed):
        _attach(package, module, name, late=False)
    if name in _armed:
        _note_missing_modules(name, module)


def attach_to(cls: type, package: str, target: Target) -> None:
    """Guard a class that stands for the target's, as when its module is the script that is run."""
    for binding in bindings_of(package):
        if binding.target == target and patching.patch(cls, binding):
            binding.become("active", "")


def reset() -> None:
    for binding in _every_loaded_binding():
        binding.restart_counts()
        binding.unit.failure = ""
        binding.unit.memories.clear()
        binding.unit.host.channel.forget()
    for part in (checks, own_rules, plugins, dashboard, evidence):
        part.reset()
    run.clear()


def _attach(package: str, module: ModuleType, name: str, late: bool) -> None:
    for binding in bindings_of(package):
        if binding.target.module == name:
            _attach_one(binding, module, late)
    if name in _base_of_copies(package) and (wanted := _host_of(package).copies):
        copies.look_for(wanted, module, bindings_of(package))


def _attach_one(binding: Binding, module: ModuleType, late: bool) -> None:
    try:
        if patching.patch(patching.owner_in(module, binding), binding):
            binding.become("active", _LATE if late else "")
        elif binding.state != "active":
            binding.become("skipped", "the same function is guarded under another name")
    except patching.TargetMissing as missing:
        _lacks(binding, binding.target.path, str(missing))
    except Exception as error:
        binding.stand_down(error)


def _note_missing_modules(package: str, module: ModuleType) -> None:
    for binding in bindings_of(package):
        name = binding.target.module
        if not name.startswith(f"{package}.") or _exists(module, name):
            continue
        if releases.version(package) is None:  # no metadata says which modules it should have
            binding.become("skipped", f"there is no module {name}")
        else:
            _lacks(binding, name, f"there is no module {name}")


def _lacks(binding: Binding, what: str, reason: str) -> None:
    if _is_namesake(binding.target.package):
        binding.become("skipped", f"{reason}; this only shares the framework's name")
    else:
        binding.lacks(what, reason)


def _is_namesake(package: str) -> bool:
    """Somebody's own file or folder of that name has none of the framework's targets."""
    module = sys.modules.get(package)
    if getattr(module, "__dict__", {}).get("__version__", "") == releases.version(package):
        return False
    targets = [binding.target for binding in bindings_of(package) if not binding.target.framework]
    return module is not None and not any(
        target.attribute in vars(module) and hasattr(module, "__path__")
        if target.module == package
        else _exists(module, target.module)
        for target in targets
    )


@functools.cache
def _host_of(package: str) -> Host:
    return next((each for each in _declared_in(supported.PACKAGES[package]) if isinstance(each, Host)), Host())


def _base_of_copies(package: str) -> list[str]:
    wanted = _host_of(package).copies
    return [wanted.base.partition(":")[0]] if wanted else []


@functools.cache
def _declared_in(home: str) -> list[Guard | Host]:
    modules = [importlib.import_module(home)]
    for found in pkgutil.iter_modules(getattr(modules[0], "__path__", []), f"{home}."):
        if not found.name.rpartition(".")[2].startswith("_"):  # helpers declare nothing, and load when they are needed
            modules.append(importlib.import_module(found.name))
    return [value for module in modules for value in vars(module).values() if isinstance(value, (Guard, Host))]


def _exists(package: ModuleType, name: str) -> bool:
    """Return whether a submodule is on disk, found without importing its parents."""
    parents = name.split(".")[1:-1]
    finders = [pkgutil.get_importer(os.path.join(root, *parents)) for root in getattr(package, "__path__", [])]
    return name in sys.modules or any(finder and finder.find_spec(name) for finder in finders)


def _every_loaded_binding() -> list[Binding]:
    return [binding for bindings in list(_loaded.values()) for binding in bindings]


def _restart_counts() -> None:
    for binding in _every_loaded_binding():
        binding.restart_counts()
    own_rules.restart_counts()


# A class that is pickled by value, as Ray does with those of a script, takes its wrappers along.
copyreg.pickle(Binding, lambda binding: (find, (binding.target.package, binding.name)))

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_restart_counts)
