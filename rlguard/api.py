"""The public functions. Everything else in the package is private."""

import os
from collections.abc import Mapping

from rlguard import supported
from rlguard.frameworks import ray
from rlguard.runtime import agent, children, ledger, log, registry, settings
from rlguard.runtime.binding import GuardStatus
from rlguard.runtime.errors import GuardError
from rlguard.runtime.ledger import Finding

__all__ = ["GuardError", "findings", "install", "status", "uninstall"]


def install(
    mode: str | None = None,
    rules: str | Mapping[str, str] | None = None,
    log_dir: str | os.PathLike[str] | None = None,
) -> None:
    """Guard this process, and those that it starts from now on.

    `mode` is "fix", "warn" or "strict". `rules` maps rule names to "off", "warn", "fix" or "raise".
    `log_dir` receives the run's record. Arguments beat RLGUARD, RLGUARD_RULES and RLGUARD_LOG_DIR.
    A second call changes the settings that it names and keeps the others.
    """
    arguments = settings.parse_arguments(mode, rules, log_dir)
    variables = children.users_variables()
    if settings.switched_off(variables):
        return
    agent.arguments.update(arguments)
    chosen = settings.resolve(variables, **agent.arguments)
    before = settings.active
    children.export(chosen)
    if chosen.mode == "off":
        agent.stop()
        return
    agent.start(chosen)
    if before is None or before.variables() != chosen.variables():
        ray.warn_if_out_of_reach()


def uninstall() -> None:
    """Stand every guard down, clear the findings, and restore the variables that install() exported."""
    agent.stop()
    agent.arguments.clear()
    registry.reset()
    ledger.clear()
    log.forget_notices()
    children.restore()


def status() -> list[GuardStatus]:
    """The state of every guard in this process."""
    agent.watch.catch_up()
    return [binding.status() for package in supported.PACKAGES for binding in registry.bindings_of(package)]


def findings() -> list[Finding]:
    """What the guards have found in this process, oldest first."""
    return ledger.findings()
