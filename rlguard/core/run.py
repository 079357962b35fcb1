"""A Run is one training job as one process sees it. Every event takes this path:

adapter -> Run.emit -> checks -> policy (warn, repair or stop) -> log, record, metrics, evidence
"""

import functools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType

from rlguard.core import causes, checks, limits, own_rules, plugins, policy, rehearsal, settings, sparing
from rlguard.core.channel import Channel
from rlguard.core.owned import Owned, can_own
from rlguard.core.run_state import RunState
from rlguard.events import Dataset, EngineGap, Event, FieldFailed, Rollouts, Step
from rlguard.output import record
from rlguard.rules import curves
from rlguard.rules.base import Fault, Verified, Withdrawn
from rlguard.rules.repairs import Edits, Remedy, Repair, Request

Remedies = Mapping[Remedy, Callable[[Sequence[int]], Edits]]
"""The repairs that an adapter can carry out. Each gets the rows that a rule names."""
NO_REMEDIES: Remedies = MappingProxyType({})
_GAP, _SKIP = "engine gap", "skipped step"

_runs: Owned["Run"] = Owned()
_names: Counter[str] = Counter()


class Run(RunState):
    def __init__(self, channel: Channel) -> None:
        super().__init__(channel)
        self.latest_gap = {name: functools.partial(_read_gap, self.notes, name) for name in EngineGap.MEASURES}
        """These are fields of a Step. The gap is measured once for a generation batch, often in another process."""

    def emit(self, event: Event, place: str, remedies: Remedies = NO_REMEDIES, seconds: float = 0.0) -> bool:
        """Hand the event to every rule that checks it, the user's included. Return True if a repair was applied.

        `seconds` is how long the data took to make, which shows how far apart the ranks may be.
        """
        if settings.REHEARSAL_FOLDER:
            rehearsal.see(event)
        if (active := settings.active) is None:
            return False
        if active is not plugins.loaded_under:
            plugins.load(self.channel)
        if active.max_loss and (rows := getattr(event, "rows", None)):
            limits.enforce(rows, active, policy.Scene(place, self, event))
        if type(event) is Dataset:
            self.census.see(event)
        try:  # noqa: SIM105 (a context manager would slow each step)
            self._note(event)
        except FieldFailed:
            pass  # each rule that needs the field says so
        repaired = False
        for check in checks.on(type(event), active):
            for found in checks.run(check, event, self):
                if isinstance(found, Verified):
                    record.write("verified", run=self.number, rule=check.rule.name, text=found.text, scope=found.scope)
                elif isinstance(found, Withdrawn):
                    causes.withdraw(check.rule.name, found.symptom, self.notes)
                else:
                    scene = policy.Scene(place, self, event, seconds)
                    repaired |= policy.judge(_completed(found, event, self._with_own(remedies, event)), scene)
        return repaired

    def _note(self, event: Event) -> None:
        if type(event) is Rollouts:
            past = event.__dict__["past"] = self.past
            past.see_rollouts(event)
        elif type(event) is Step:
            self.past.see_step(event)
        elif type(event) is EngineGap:
            self.past.see_gap(event)
            if own_rules.checks_of(Step):
                self.notes.post(_GAP, {name: getattr(event, name) for name in EngineGap.MEASURES})

    def mark_a_skip(self, number: int) -> None:
        """Mark the optimizer step with this number as skipped. A worker leaves that to the process with the curves."""
        if (past := self.past).position:
            past.add(step := past.step or number, {curves.SKIPPED: step})
        else:
            self.notes.post(_SKIP, True)

    def collect_skips(self, step: int) -> None:
        """Mark this step of the loop if a worker has skipped an update since the last one."""
        if self.notes.read(_SKIP):
            self.notes.remove(_SKIP)
            self.past.add(step, {curves.SKIPPED: step})

    def _with_own(self, remedies: Remedies, event: Event) -> Remedies:
        """The run itself knows its checkpoints, so no adapter has to offer that one be spared after a fall."""

        def spare(steps: Sequence[int]) -> Edits:
            if saved := self.past.saved_by(steps[0])[0]:
                sparing.spare(self.channel, saved)
            return []

        return {**remedies, Remedy.SPARE: spare} if type(event) is Rollouts else remedies

    def name_after(self, trainer: object) -> None:
        """Take the name of the trainer's class, with a number from the second of that name on."""
        if not self.name:
            kind = type(trainer).__name__
            _names[kind] += 1
            self.name = kind if _names[kind] == 1 else f"{kind} {_names[kind]}"


def of(owner: object, channel: Channel) -> Run:
    """Return the run of a trainer, or of a dataset or optimizer that has none. It lasts as long as its owner does.

    Calls that show no owner share one run.
    """
    return _runs.get(owner) or _runs.of(owner if can_own(owner) else channel, lambda: Run(channel))


def clear() -> None:
    _runs.clear()
    _names.clear()


def _read_gap(notes: Channel, name: str) -> float | None:
    gap: float | None = (notes.read(_GAP) or {}).get(name)
    return gap


def _completed(fault: Fault, event: Event, remedies: Remedies) -> Fault:
    """Add what only the adapter knows: how to make the repair, and whether the user's code comes later."""
    if fault.rule.is_the_users:  # it acts as it was declared
        return fault
    fault.users_code = fault.users_code or event.users_code
    if isinstance(request := fault.repair, Request):
        fault.held_back = fault.held_back or event.held_back
        drops_rows = request.remedy is Remedy.DROP
        remedy = remedies.get(request.remedy)
        fault.repair = Repair(functools.partial(remedy, request.rows), request.done, drops_rows) if remedy else None
        if drops_rows and not remedy:  # the adapter knows that they still teach something
            fault.fate = ""
    return fault
