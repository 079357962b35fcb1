"""Decides what happens to a fault, and does it."""

import contextlib
import dataclasses
import logging
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from rlguard import supported
from rlguard.core import causes, rehearsal, repairing, settings, signals
from rlguard.core.channel import Channel
from rlguard.core.errors import GuardError
from rlguard.core.run_state import RunState
from rlguard.events import Dataset, Event, Source
from rlguard.output import dashboard, evidence, ledger, log, wording
from rlguard.rules.base import Fault
from rlguard.rules.repairs import Edits, Repair

_UNCHANGED = "none; nothing was changed"

_collected: list[Fault] | None = None
repeaters: dict[str, Callable[[Edits], bool]] = {}
"""They go by rule. Each does nothing and returns False after the settings change or the findings are cleared."""


@dataclasses.dataclass(slots=True)
class Scene:
    """Where a fault was found."""

    place: str
    run: RunState
    event: Event | None = None
    seconds: float = 0.0
    """How long the guarded call has taken, which shows how far apart the ranks may be."""
    source: Source | None = None
    """The hook's way to the rows of its faults."""


@dataclasses.dataclass(slots=True)
class _Description:
    """Made once, and only if it is needed: finding a row's source may read the whole dataset."""

    fault: Fault
    scene: Scene
    outcome: str
    made: tuple[str, dict[str, Any]] | None = None

    def __call__(self) -> tuple[str, dict[str, Any]]:
        scene = self.scene
        self.made = self.made or wording.describe(self.fault, scene.place, scene.run, scene.event, self.outcome)
        return self.made


PATIENCE = 30.0
"""Seconds, on top of twice its own time, for which a rank waits for the others before it drops rows."""


def action_for(fault: Fault, active: settings.Settings) -> str:
    default = fault.default or fault.rule.default
    if fault.users_code or fault.held_back or (default == "fix" and fault.repair is None):
        default = "warn"
    if default == "raise" and active.mode == "fix" and _would_end_a_search(fault):
        default = "warn"
    chosen = active.rules.get(fault.rule.name)
    if chosen == "fix":
        return "fix" if fault.repair else default
    if chosen:
        return chosen
    if active.mode == "warn":
        return "warn"
    if active.mode == "strict" and default == "fix" and not fault.rule.lossless:
        return "raise"
    return default


def judge(fault: Fault, scene: Scene, action: str = "") -> bool:
    """Repair, warn or raise, as the settings say unless an `action` is given. True if repaired."""
    if fault.fate == "dropped":
        scene.run.census.removed["framework"] += len(fault.rows)
    action = action or (action_for(fault, settings.active) if settings.active else "off")
    if fault.fate and action != "off":
        scene.run.census.add(fault)
    fault = causes.traced(fault, scene.run.notes)
    if action == "raise":
        message = _report(fault, scene, action, "stopped the run")()[0]
        rehearsal.end("stop")
        raise GuardError(message, rule=fault.rule.name)
    if action == "fix" and isinstance(fault.repair, Repair):
        return _repair(fault, fault.repair, scene)
    if action != "off":
        causes.note(fault, fault.chain.explains, scene.run.notes)
        _report(fault, scene, "warn", _why_unchanged(fault))
    return False


def allow_repeats(fault: Fault, place: str) -> None:
    """Give a fast path a way to make and count a routine repair again, after `judge` has had it made once."""
    active, key = settings.active, (fault.rule.name, place, "fix", True, fault.identity)

    def repeat(edits: Edits) -> bool:
        if allowed := settings.active is active and ledger.count_again(key):
            repairing.apply(edits)
        return allowed

    repeaters[fault.rule.name] = repeat


@contextlib.contextmanager
def collecting() -> Iterator[list[Fault]]:
    """Hand the faults, with all their rows, to the caller instead of the log."""
    global _collected
    faults: list[Fault] = []
    outer, _collected = _collected, faults
    try:
        yield faults
    finally:
        _collected = outer


def is_collecting() -> bool:
    """Then the user has asked for exact counts, whatever they cost."""
    return _collected is not None


def _repair(fault: Fault, repair: Repair, scene: Scene) -> bool:
    outcome = "none; the repair failed, and nothing was changed"
    repaired = False
    try:
        edits = repair.plan()
        if repair.drops_rows and not _ranks_agree(fault, scene):
            outcome = "none; not every rank confirmed these same rows, so no rank drops any"
        else:
            repairing.apply(edits)
            repaired, outcome = True, repair.done
            causes.note(fault, fault.chain.leaves, scene.run.notes)
            if repair.drops_rows:
                scene.run.census.removed["rlguard"] += len(fault.rows)
    except repairing.OriginalFailed as error:
        signals.pass_on(error)
    finally:
        _report(fault, scene, "fix" if repaired else "warn", outcome)
    return repaired


def _ranks_agree(fault: Fault, scene: Scene) -> bool:
    question = f"{fault.rule.name} {fault.of_dataset} {list(fault.rows)}"
    return scene.run.channel.agree(question, PATIENCE + 2 * scene.seconds)


def _would_end_a_search(fault: Fault) -> bool:
    """A search expects some of its trials to fail, and goes on. A user's rule stops as it was declared."""
    if (fault.default or fault.rule.default) != "raise" or fault.rule.is_the_users:
        return False
    return is_in_a_search()


def is_in_a_search() -> bool:
    homes = (str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_stack(sys._getframe()))
    return any(home.startswith(supported.SEARCHES) for home in homes)


def _why_unchanged(fault: Fault) -> str:
    reason = f"your own {fault.users_code} comes after this check" if fault.users_code else fault.held_back
    if not reason:
        return "none, as a stop would end the whole hyperparameter search" if _would_end_a_search(fault) else _UNCHANGED
    on_request = f"; RLGUARD_RULES={fault.rule.name}=fix repairs it all the same" if fault.repair else ""
    return f"none, as {reason}{on_request}"


def _report(fault: Fault, scene: Scene, action: str, outcome: str) -> ledger.Describe:
    describe = _Description(fault, scene, outcome)
    if _collected is not None:
        _collected.append(fault)
        return describe
    routine = fault.routine and action != "raise"
    place = "" if fault.rule.is_one_finding else scene.place
    identity, new = ledger.enter(fault, place, action, routine, describe, scene.run.past.step)
    shared = fault.on_every_rank or fault.of_dataset is not None
    if not routine:
        alike = shared or bool(scene.event and scene.event.ranks)
        dashboard.count(fault.rule.name, len(fault.samples) or 1, alike, scene.run)
    if settings.active and settings.active.evidence and (not routine if fault.of_dataset is None else new):
        evidence.save(fault, identity, scene.event, _source_of(fault, scene), scene.run.channel)
    if _holds_first_row(fault, scene) and (scene.run.once.is_new(identity) or new):
        # A rank that stops must say why.
        aloud = action == "raise" or _is_this_ranks_to_say(fault, shared, identity, scene.run.channel)
        aloud = aloud and not rehearsal.is_read()  # there the checker prints each finding
        level = logging.ERROR if action == "raise" else logging.WARNING
        explained = action != "raise" and causes.KEY in fault.details
        log.emit(level if aloud and not routine and not explained else logging.DEBUG, describe()[0])
        if aloud and explained and action == "fix":  # a change to the run is never silent
            log.emit(
                level, f"rlguard: {fault.rule.name} {outcome}, for the cause that {fault.details[causes.KEY]} gave"
            )
    return describe


def _is_this_ranks_to_say(fault: Fault, shared: bool, identity: str, channel: Channel) -> bool:
    if shared:
        return channel.is_first(identity)
    # Any number of ranks may have a user's fault, so the first to come says it.
    return not fault.rule.is_the_users or channel.is_first(identity, rank_0_first=False)


def _source_of(fault: Fault, scene: Scene) -> Source | None:
    if not isinstance(dataset := scene.event, Dataset):
        return scene.source
    if fault.of_dataset and not fault.rows:
        return None
    source = dataset.evidence or (scene.run.sources.get(dataset.label) if fault.of_dataset else None)
    if source is None or scene.run.census.has_the_users_numbers:
        return source
    return lambda row: (found := source(row)) and {**found, "source_row": None}


def _holds_first_row(fault: Fault, scene: Scene) -> bool:
    """Of the ranks that get one event, the one with the first row speaks, as only it knows that row's source."""
    ranks = scene.event.ranks if scene.event else None
    if fault.on_every_rank and not fault.rows:
        return True
    return not ranks or scene.run.channel.rank() in (None, ranks[fault.rows[0] if fault.rows else 0])
