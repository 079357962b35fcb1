"""Sets the variables that carry install()'s settings to child processes."""

import os
import site

from rlguard.core.settings import VARIABLES, Settings

SITE_FOLDER = os.path.join(os.path.dirname(os.path.dirname(os.path.abspath(__file__))), "site")

_replaced: dict[str, str | None] = {}
_exported: dict[str, str | None] = {}


def users_variables() -> dict[str, str]:
    """The variables as the user set them, without what install() has exported."""
    values = {name: _users_value(name) for name in VARIABLES}
    return {name: value for name, value in values.items() if value is not None}


def export(settings: Settings) -> None:
    values: dict[str, str | None] = dict.fromkeys(VARIABLES) | settings.variables()
    if not pth_file_is_installed():
        values["PYTHONPATH"] = with_site_folder(os.environ.get("PYTHONPATH", ""))
    for name, value in values.items():
        _replaced[name] = _users_value(name)
        _exported[name] = value
        _put(name, value)


def variables_for(settings: Settings) -> dict[str, str]:
    """All of those of a command that is to run with these settings. Its interpreter may lack the .pth file."""
    inherited = {name: value for name, value in os.environ.items() if name not in VARIABLES}
    return inherited | settings.variables() | {"PYTHONPATH": with_site_folder(os.environ.get("PYTHONPATH", ""))}


def restore() -> None:
    for name in _exported:
        _put(name, _users_value(name))
    _exported.clear()


def pth_file_is_installed() -> bool:
    folders = site.getsitepackages() + ([site.getusersitepackages()] if site.ENABLE_USER_SITE else [])
    return any(os.path.exists(os.path.join(folder, "rlguard-init.pth")) for folder in folders)


def with_site_folder(python_path: str) -> str:
    """Return a PYTHONPATH on which an interpreter that lacks the .pth file still obeys RLGUARD."""
    entries = python_path.split(os.pathsep) if python_path else []
    return python_path if SITE_FOLDER in entries else os.pathsep.join([SITE_FOLDER, *entries])


def _users_value(name: str) -> str | None:
    value = os.environ.get(name)
    return _replaced[name] if name in _exported and value == _exported[name] else value


def _put(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value
