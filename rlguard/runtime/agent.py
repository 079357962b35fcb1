"""The on and off switch. Loaded at interpreter start, so the rest of the runtime waits for a framework."""

import sys

from rlguard import guards
from rlguard.runtime.settings import Settings
from rlguard.runtime.watch import ImportWatch

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType
    from typing import Any

settings: Settings | None = None
"""None while rlguard is off."""

arguments: "dict[str, Any]" = {}
"""What the calls of install() have asked for so far."""


def start(chosen: Settings) -> None:
    global settings
    previous, settings = settings, chosen
    if chosen.log_dir and (previous is None or previous.variables() != chosen.variables()):
        from rlguard.runtime import record

        record.begin()
    if watch not in sys.meta_path:
        sys.meta_path.insert(0, watch)
    for package in guards.PACKAGES:
        if package in sys.modules:
            from rlguard.runtime import registry

            registry.arm(package, late=True)
            registry.loaded(sys.modules[package], package, late=True)


def stop() -> None:
    """The wrappers stay, switched off: removing them would also remove wrappers that others put on top."""
    global settings
    if settings is not None and settings.log_dir:
        from rlguard.runtime import record

        record.settle()
    settings = None
    if watch in sys.meta_path:
        sys.meta_path.remove(watch)


def _before_import(name: str) -> None:
    if name in guards.PACKAGES:
        from rlguard.runtime import registry

        registry.arm(name, late=False)


def _after_import(module: "ModuleType", name: str) -> None:
    from rlguard.runtime import registry

    registry.loaded(module, name, late=False)


watch = ImportWatch(set(guards.PACKAGES), _before_import, _after_import)
