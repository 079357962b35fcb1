"""The on and off switch. Loaded at interpreter start, so the rest of the runtime waits for a framework."""

import sys

from rlguard import supported
from rlguard.runtime import settings
from rlguard.runtime.watch import ImportWatch

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType
    from typing import Any

arguments: "dict[str, Any]" = {}
"""What the calls of install() have asked for so far."""


def start(chosen: settings.Settings) -> None:
    previous, settings.active = settings.active, chosen
    if chosen.log_dir and (previous is None or previous.variables() != chosen.variables()):
        from rlguard.runtime import record

        record.begin()
    if watch not in sys.meta_path:
        sys.meta_path.insert(0, watch)
    for package in supported.PACKAGES:
        if sys.modules.get(package) is not None:
            from rlguard.runtime import registry

            registry.arm_late(package, watch)


def stop() -> None:
    """The wrappers stay, switched off: removing them would also remove wrappers that others put on top."""
    if settings.active is not None and settings.active.log_dir:
        from rlguard.runtime import record

        record.settle()
    settings.active = None
    if watch in sys.meta_path:
        sys.meta_path.remove(watch)


def _before_import(name: str) -> None:
    if name in supported.PACKAGES:
        from rlguard.runtime import registry

        registry.arm(name, watch, late=False)


def _after_import(module: "ModuleType", name: str) -> None:
    from rlguard.runtime import registry

    registry.loaded(module, name)


watch: ImportWatch = ImportWatch(set(supported.PACKAGES), _before_import, _after_import)
