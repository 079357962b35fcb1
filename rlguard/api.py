"""These are the public names. Everything else in the package is private."""

import os
from collections.abc import Iterable, Mapping

from rlguard import agent, supported
from rlguard.adapters.own_loop import OwnRun
from rlguard.adapters.ray import workers
from rlguard.core import children, own_rules, settings
from rlguard.core import plugins as loader
from rlguard.core.errors import GuardError
from rlguard.core.lifecycle import following
from rlguard.core.own_rules import OwnFault, rule
from rlguard.events import Rollouts, Setup, Step, Tokens
from rlguard.output import evidence as saved_rows
from rlguard.output import ledger, log
from rlguard.output.ledger import Finding
from rlguard.patch import registry
from rlguard.patch.binding import GuardStatus

__all__ = [
    "Fault",
    "GuardError",
    "Rollouts",
    "Run",
    "Setup",
    "Step",
    "Tokens",
    "findings",
    "install",
    "rule",
    "status",
    "uninstall",
]

Fault, Run = OwnFault, OwnRun


def install(
    mode: str | None = None,
    rules: str | Mapping[str, str] | None = None,
    log_dir: str | os.PathLike[str] | None = None,
    max_loss: str | None = None,
    evidence: bool | None = None,
    plugins: str | os.PathLike[str] | Iterable[str | os.PathLike[str]] | None = None,
    stall_after: str | float | None = None,
) -> None:
    """Guard this process, and those that it starts from now on.

    `mode` is "fix", "warn" or "strict". `rules` maps rule names to "off", "warn", "fix" or "raise".
    `log_dir` receives the run's record, and with `evidence` the rows behind each finding. `max_loss`, such as "5%", is
    the share of a training set that may be lost. `plugins` are modules or .py files that declare rules.
    `stall_after`, such as "20m", replaces the time without progress that rlguard would take for a stall.
    Arguments beat the RLGUARD variables. A second call changes the settings that it names and keeps the others.
    """
    arguments = settings.parse_arguments(
        mode=mode,
        rules=rules,
        log_dir=log_dir,
        max_loss=max_loss,
        evidence=evidence,
        plugins=plugins,
        stall_after=stall_after,
    )
    variables = children.users_variables()
    if settings.switched_off(variables):
        return
    agent.arguments.update(arguments)
    chosen = settings.resolve(variables, **agent.arguments)
    before = settings.active
    children.export(chosen)
    if chosen.mode == "off":
        following.reset()
        agent.stop()
        return
    agent.start(chosen)
    saved_rows.warn_if_homeless()
    if chosen.plugins:
        loader.load()
    if before is None or before.variables() != chosen.variables():
        workers.warn_if_out_of_reach()


def uninstall() -> None:
    """Stand every guard down, clear the findings, and restore the variables that install() exported."""
    following.reset()
    agent.stop()
    agent.arguments.clear()
    registry.reset()
    ledger.clear()
    log.forget_notices()
    children.restore()


def status() -> list[GuardStatus]:
    """Return the state of every guard in this process, and of each rule of the user's."""
    agent.watch.catch_up()
    loader.load()
    guards = [binding.status() for package in supported.PACKAGES for binding in registry.bindings_of(package)]
    own = [GuardStatus(each.target, (each.name,), *each.state(), each.calls.count) for each in own_rules.in_use()]
    return [*guards, *own, *(GuardStatus(name, (), "failed", why, 0) for name, why in loader.failures().items())]


def findings() -> list[Finding]:
    """Return what the guards have found in this process, oldest first."""
    return ledger.findings()
