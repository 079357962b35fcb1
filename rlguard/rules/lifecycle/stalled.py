from collections import Counter
from collections.abc import Iterator, Sequence

from rlguard.events import Stall, Whereabouts
from rlguard.rules import phases
from rlguard.rules.base import Fault, Rule, counted, numbered

RULE = Rule("stalled", "warn", "steps", "Nothing has moved for far longer than usual")
_SHOWN = 3
"""So many different places are given for each kind of process."""


@RULE.on(Stall, needs=["processes"])
def check(stall: Stall) -> Iterator[Fault]:
    yield found(stall)


def found(stall: Stall) -> Fault:
    everyone, culprits = stall.processes, awaited(stall)
    leaders = [each for each in (*culprits, *everyone) if not each.role]
    subject = (leaders or everyone)[0]
    silent = min(each.silent for each in everyone)
    timeout = next((each.timeout for each in everyone if each.timeout), None)
    what = f"nothing has moved for {phases.duration(silent)}"
    if timeout and silent < subject.limit:
        waited = max(each.silent for each in everyone if each.timeout)
        what = f"a rank has waited for {phases.duration(waited)}"
    rows = sorted({row for each in everyone for row in each.rows})
    outstanding = sum(each.outstanding for each in everyone)
    causes = [
        line for role in dict.fromkeys(each.role for each in everyone) for line in _of_role(stall, role, culprits)
    ]
    if outstanding:
        known = f", of {numbered('dataset row', rows)}" if rows else ""
        causes.append(f"{counted(outstanding, 'rollout')} {'is' if outstanding == 1 else 'are'} outstanding{known}")
    fix = "look at what that line waits for, and give it a time limit"
    if timeout:
        causes.append(f"the process group's timeout is {phases.duration(timeout)}, and a longer wait ends the job")
        fix += ". If the wait is normal, raise that timeout"
    else:
        fix += ". If such a pause is normal, set RLGUARD_STALL_AFTER above it"
    return Fault(
        RULE,
        what=f"{what}; {_usually(subject)}",
        where=phases.moment(subject.step, subject.steps, subject.phase),
        cause="; ".join(causes) or "no thread is in code of yours or of a library",
        fix=fix,
        details={
            "step": subject.step,
            "phase": subject.phase,
            "seconds": round(silent, 1),
            "ranks": [each.rank for each in culprits if each.rank is not None][:20],
            "outstanding": outstanding,
            "source_rows": rows[:20],
        },
        variant=f"{subject.step} {subject.phase} {subject.places}",
    )


def awaited(stall: Stall) -> list[Whereabouts]:
    """Return the ranks for which the others wait, if that shows."""
    roles = dict.fromkeys(each.role for each in stall.processes)
    groups = ([each for each in stall.processes if each.role == role and each.rank is not None] for role in roles)
    found = [each for ranks in groups for each in _awaited_among(ranks)]
    # The others may all be waiting for one that has not answered.
    return [each for each in found if each.holds_the_gil] if stall.unheard else found


def _awaited_among(ranks: list[Whereabouts]) -> list[Whereabouts]:
    """On a GPU a collective returns at once, and the rank waits at its next read. So there are several signs."""
    free = [each for each in ranks if not each.is_in_a_collective]
    lowest = min((each.step or 0 for each in ranks), default=0)
    commonest = Counter(tuple(each.places) for each in ranks).most_common(1)
    elsewhere = [each for each in free if tuple(each.places) != commonest[0][0]]
    signs = (
        [each for each in ranks if each.holds_the_gil],
        [each for each in free if (each.step or 0) == lowest]
        if any((each.step or 0) > lowest for each in ranks)
        else [],
        free if 2 * len(free) <= len(ranks) else [],
        [each for each in ranks if (each.step or 0) == lowest],
        elsewhere if commonest and 2 * commonest[0][1] > len(ranks) else [],
    )
    return next((some for some in signs if 0 < len(some) < len(ranks)), [])


def _of_role(stall: Stall, role: str, culprits: Sequence[Whereabouts]) -> Iterator[str]:
    group = [each for each in stall.processes if each.role == role]
    own = [each for each in culprits if each.role == role]
    unheard = stall.unheard if role == stall.processes[0].role else ()
    of_role = f" of the {role}s" if role else ""
    if unheard:
        is_awaited = all(each.is_in_a_collective for each in group if not each.holds_the_gil)
        reasons = "having died, been suspended, held the GIL, left the run, or run without rlguard"
        lead = f"the others wait for {numbered('rank', unheard)}{of_role}, which" if is_awaited else ""
        yield f"{lead or numbered('rank', unheard) + of_role} gave no answer, {reasons}"
    elif own:
        yield f"the others wait for {numbered('rank', sorted(each.rank or 0 for each in own))}{of_role}"
    by_place: dict[tuple[object, ...], list[Whereabouts]] = {}
    first = {id(each) for each in own}
    for each in sorted(group, key=lambda each: (id(each) not in first, each.rank or 0)):
        if each.places or id(each) in first:
            by_place.setdefault((*each.places, each.step, each.holds_the_gil), []).append(each)
    steps_differ = len({each.step for each in group}) > 1
    for alike in list(by_place.values())[:_SHOWN]:
        step = f"in step {alike[0].step} " if steps_differ and alike[0].step is not None else ""
        yield f"{_who(alike, has_workers=any(each.role for each in stall.processes))} {step}{_where(alike[0])}"
    if len(by_place) > _SHOWN:
        yield f"{sum(map(len, list(by_place.values())[_SHOWN:]))} more are elsewhere"


def _who(alike: Sequence[Whereabouts], has_workers: bool) -> str:
    role, verb = alike[0].role, "is" if len(alike) == 1 else "are"
    if alike[0].rank is not None:
        return numbered("rank", [each.rank or 0 for each in alike]) + (f" of the {role}s" if role else "") + f" {verb}"
    return f"{counted(len(alike), role)} {verb}" if role else "the trainer is" if has_workers else "it is"


def _where(process: Whereabouts) -> str:
    if not process.places:
        return "idle"
    child = f", with a child process at {process.childs_place}" if process.childs_place else ""
    return "at " + ", and at ".join(process.places) + (", holding the GIL" if process.holds_the_gil else child)


def _usually(process: Whereabouts) -> str:
    if process.usual is None:
        return "this phase has not been timed before"
    return f"this phase usually takes {phases.duration(process.usual)}"
