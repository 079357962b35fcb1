"""Works out from a job's records which parts of its runs were watched, and why the others were not."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, get_args

from rlguard.events import Part
from rlguard.rules.catalogue import RULES

_MOST = 1000
_NO_RUN = "guards ran, but no trainer that rlguard knows and no rlguard.Run has begun to train"


class Unwatched(NamedTuple):
    trainer: str
    parts: tuple[str, ...]
    reason: str


@dataclass
class Coverage:
    """This is the whole job's."""

    rules_checked: set[str] = field(default_factory=set)
    rules_by_part: dict[str, set[str]] = field(default_factory=dict)
    """It holds each part on which a check has run."""
    out_of_sight: dict[Unwatched, None] = field(default_factory=dict)
    """An adapter has known these at once."""
    missed: dict[Unwatched, None] = field(default_factory=dict)
    """A run had these parts, and no check ran on them."""
    awaited: dict[Unwatched, None] = field(default_factory=dict)
    """These are missed unless some process has checked that part."""
    shared: set[str] = field(default_factory=set)
    """The parts that were checked for a run whose work is spread over processes."""
    has_a_run: bool = False
    needs_a_run: bool = False

    def unwatched(self) -> list[Unwatched]:
        explained = {(each.trainer, part) for each in self.out_of_sight for part in each.parts}
        missed = [*self.missed, *(each for each in self.awaited if not self.shared.issuperset(each.parts))]
        found = [*self.out_of_sight, *(each for each in missed if (each.trainer, *each.parts) not in explained)]
        if self.needs_a_run and not self.has_a_run and not found:
            return [Unwatched("this job", ("steps",), _NO_RUN)]
        return found

    def by_trainer(self, known_at_once: bool = False) -> dict[str, str]:
        reasons: dict[str, list[str]] = {}
        for each in self.out_of_sight if known_at_once else self.unwatched():
            reasons.setdefault(each.trainer, []).append(each.reason)
        return {trainer: "; ".join(each) for trainer, each in reasons.items()}

    def watched(self) -> dict[str, list[str]]:
        """Return the parts on which a check has run, each with those of rlguard's rules that have looked at it.

        One that is known to be partly out of sight is left out.
        """
        hidden = {part for each in self.out_of_sight for part in each.parts}
        on_events = {rule for rules in self.rules_by_part.values() for rule in rules}
        others = self.rules_checked - on_events
        return {
            part: [name for name, rule in RULES.items() if name in rules or (name in others and rule.part == part)]
            for part in get_args(Part)
            if part not in hidden and (rules := self.rules_by_part.get(part))
        }

    def own_rules(self) -> list[str]:
        """Return those of the user's that got an event."""
        return sorted(rule for rule in self.rules_checked if "/" in rule)


class ProcessCoverage:
    """It takes the lines of one process, and adds them to the job's coverage."""

    def __init__(self, job: Coverage) -> None:
        self._job = job
        self._expected: dict[int, list[Unwatched]] = {}
        self._checked: dict[int, set[str]] = {}

    def take(self, event: dict[str, Any]) -> None:
        job, kind = self._job, event["event"]
        parts = tuple(dict.fromkeys(map(str, event.get("parts", ()))))
        if kind == "unwatched":
            _add(job.out_of_sight, [Unwatched(str(event["trainer"]), parts, str(event["reason"]))])
        elif kind == "part":
            part = Unwatched(str(event["trainer"]), (str(event["part"]),), str(event["reason"]))
            job.has_a_run = True
            if event["local"]:
                self._expected.setdefault(int(event["run"]), []).append(part)
            else:
                _add(job.awaited, [part])
        elif kind == "checked":
            job.rules_checked.add(str(event["rule"]))
            self._checked.setdefault(int(event["run"]), set()).update(parts)
            for name in parts:
                job.rules_by_part.setdefault(name, set()).add(str(event["rule"]))
        if len(self._checked) + len(self._expected) > 2 * _MOST:  # the oldest run has long ended
            self._settle(min(*self._checked, *self._expected))

    def guard_was_called(self, rules: Iterable[str], *, earns_its_part: bool) -> None:
        """Records of 0.1 and 0.2 credit a part to any guard that was called, and keep the verdicts that they had."""
        self._job.needs_a_run |= not earns_its_part
        for name in rules:
            self._job.rules_checked.add(name)
            if earns_its_part and name in RULES:
                self._job.rules_by_part.setdefault(RULES[name].part, set()).add(name)

    def finish(self) -> None:
        for run in sorted({*self._checked, *self._expected}):
            self._settle(run)

    def _settle(self, run: int) -> None:
        checked, expected = self._checked.pop(run, set()), self._expected.pop(run, [])
        if not expected:  # what one trainer has had checked does not vouch for another
            self._job.shared |= checked
        _add(self._job.missed, [each for each in expected if not checked.issuperset(each.parts)])


def _add(known: dict[Unwatched, None], more: Iterable[Unwatched]) -> None:
    for each in more:
        if len(known) < _MOST:
            known[each] = None
