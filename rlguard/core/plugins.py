"""Loads the modules that declare users' rules.

It waits for the first event. At interpreter start the script's folder is not on the path yet, and a plug-in that
imports a framework would slow down every process.
"""

import functools
import importlib
import importlib.machinery
import importlib.util
import os
import sys
import zlib
from collections.abc import Callable

from rlguard.core import own_rules, settings, signals
from rlguard.core.channel import Channel
from rlguard.output import log, record

GROUP = "rlguard"
_INSTALLED = ""
"""Stands for the entry points, whose rules hold whatever the settings name."""

_tried: dict[str, str] = {}
"""With the reason for a failure."""
loaded_under: settings.Settings | None = None


def load(channel: Channel | None = None) -> None:
    global loaded_under
    active = settings.active
    if active is None or active is loaded_under:
        return
    loaded_under = active
    _try("the installed plug-ins", _INSTALLED, functools.partial(_load_installed, channel), channel)
    for name in active.plugins:
        _try(
            f"the plug-in {name}",
            name,
            functools.partial(_run_file if settings.is_path(name) else importlib.import_module, name),
            channel,
        )


def failures() -> dict[str, str]:
    return {label: reason for label, reason in _tried.items() if reason}


def out_of_workers_reach() -> list[str]:
    """Return the rules that no plug-in brings, so that a process which does not run the user's script lacks them."""
    if all(each.plugin is not None for each in own_rules.in_use()):
        return []
    load()
    homes = [*(settings.active.plugins if settings.active else ()), *(each.module for each in _entry_points())]
    return [
        each.name
        for each in own_rules.in_use()
        if each.plugin is None and not any(f"{each.module}.".startswith(f"{home}.") for home in homes)
    ]


def reset() -> None:
    global loaded_under
    loaded_under = None
    _tried.clear()


def _entry_points() -> "list[importlib.metadata.EntryPoint]":
    import importlib.metadata

    return list(importlib.metadata.entry_points(group=GROUP))


def _load_installed(channel: Channel | None) -> None:
    for entry in _entry_points():
        _try(f"the plug-in {entry.value}", _INSTALLED, entry.load, channel)


def _try(label: str, plugin: str, action: Callable[[], object], channel: Channel | None) -> None:
    if label in _tried:
        return
    _tried[label], before = "", set(own_rules.in_use())
    token = own_rules.loading.set(plugin)
    try:
        action()
    except (Exception, SystemExit) as error:
        signals.pass_on(error)
        reason = _tried[label] = _describe(error)
        kept = sorted({each.name for each in set(own_rules.in_use()) - before})
        record.failure(label, reason)
        rest = f"Of its rules, only {', '.join(kept)} will be checked." if kept else "Its rules are not checked."
        log.notice(f"cannot load {label}: {reason}. {rest}", channel)
    finally:
        own_rules.loading.reset(token)


def _run_file(path: str) -> None:
    """Import the file under a name of its own, so that a rules.py or a random.py hides no other module."""
    name = f"{os.path.splitext(os.path.basename(path))[0]}_{zlib.crc32(os.fsencode(path)):08x}"
    loader = importlib.machinery.SourceFileLoader(name, path)
    spec = importlib.util.spec_from_file_location(name, path, loader=loader)
    assert spec
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    loader.exec_module(module)


def _describe(error: BaseException) -> str:
    """No batch has reached the plug-in, so the error's text is safe to show."""
    place = log.users_place(error)
    text = str(error).strip().partition("\n")[0][:300].rstrip(".")
    kind = f"{type(error).__name__} at {place}" if place else type(error).__name__
    return f"{kind}: {text}" if text else kind
