"""This is the on and off switch. It is loaded at interpreter start, so all else waits for a framework."""

import os
import sys

from rlguard import supported
from rlguard.core import settings
from rlguard.patch.watch import ImportWatch

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType
    from typing import Any

arguments: "dict[str, Any]" = {}
"""What the calls of install() have asked for so far."""


_booted = False


def boot() -> None:
    """Obey the RLGUARD variable at interpreter start. The .pth file calls this twice in a venv."""
    global _booted
    if _booted or not os.environ.get("RLGUARD", "").strip():
        return
    _booted = True
    if settings.REHEARSAL_FOLDER:
        from rlguard.adapters import rehearsal_ends

        rehearsal_ends.arm()
    if settings.switched_off(os.environ):
        return
    chosen = settings.resolve(os.environ)
    for name in (settings.LOG_DIR, settings.PLUGINS):
        if os.environ.get(name):  # Hydra and Ray change the working directory, so children need absolute paths
            os.environ[name] = chosen.variables().get(name, "")
    start(chosen)


def start(chosen: settings.Settings) -> None:
    previous, settings.active = settings.active, chosen
    if chosen.log_dir and (previous is None or previous.variables() != chosen.variables()):
        from rlguard.output import record

        record.begin()
    if watch not in sys.meta_path:
        sys.meta_path.insert(0, watch)
    for package in supported.PACKAGES:
        if sys.modules.get(package) is not None:
            from rlguard.patch import registry

            registry.arm_late(package, watch)


def stop() -> None:
    """The wrappers stay, switched off: removing them would also remove wrappers that others put on top."""
    if settings.active is not None and settings.active.log_dir:
        from rlguard.output import record

        record.leave()
    settings.active = None
    if watch in sys.meta_path:
        sys.meta_path.remove(watch)


def _before_import(name: str) -> None:
    if name in supported.PACKAGES:
        from rlguard.patch import registry

        registry.arm(name, watch, late=False)


def _after_import(module: "ModuleType", name: str) -> None:
    from rlguard.patch import registry

    registry.loaded(module, name)


watch: ImportWatch = ImportWatch(set(supported.PACKAGES), _before_import, _after_import)
