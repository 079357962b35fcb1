"""Finds out whether a job has stalled. One process that has waited too long asks, and the others say where they are.

Nothing here runs in a thread that trains, and a job whose steps are quick never comes here.
"""

import dataclasses
import logging
import math
import os
import time
from collections.abc import Callable, Sequence
from typing import Any

from rlguard.core import settings, signals
from rlguard.core.channel import Channel
from rlguard.core.errors import GuardError
from rlguard.core.lifecycle import frozen, processes, stacks
from rlguard.core.lifecycle import position as positions
from rlguard.core.lifecycle.watch import LAUNCHER, Watch
from rlguard.events import Stall, Whereabouts
from rlguard.output import log, snapshot
from rlguard.output.snapshot import Snapshot
from rlguard.rules import phases
from rlguard.rules.lifecycle import stalled

_TOPIC, _ANSWERS = "stall", "whereabouts"
_FIELDS = [each.name for each in dataclasses.fields(Whereabouts)]
"""Another node may have another release of rlguard."""
_SHORTEST_PATIENCE = 2.5
"""Seconds for which answers are awaited. Every process looks for a question more often than that."""


class Inquiry:
    """It is one process's part in this. The job's note has the number of the latest question, and what came of it."""

    def __init__(self, channel: Channel, sleep: Callable[[float], object] = time.sleep) -> None:
        self._channel, self._sleep = channel, sleep
        self._name = os.urandom(6).hex()
        self._note: dict[str, Any] = {"number": 0, "state": ""}
        self._asked_at = -math.inf

    def follow(self, watch: Watch) -> str:
        """Answer a new question. Return the message of a stall for which the job is to end, if there is one."""
        note = None
        with signals.suppress(Exception):  # the store may have gone with another process
            note = self._channel.read(_TOPIC)
        if note and note != self._note:
            self._take(note, watch)
            if note["state"] == "asked" and watch.role != LAUNCHER:
                self._answer(watch)
        return str(self._note.get("stop", ""))

    def is_due(self, watch: Watch) -> bool:
        """Return whether it is time for another question."""
        is_being_asked = self._note["state"] in ("claimed", "asked")  # if that lasts, the one who asked has died
        pause = max(watch.pace() / 6, 8 * _SHORTEST_PATIENCE * is_being_asked)
        return self._note["state"] != "reported" and positions.clock() - self._asked_at > pause

    def ask(self, watch: Watch, tick: float) -> bool:
        """Ask the other processes, unless another does so. Return True if this one has reported a stall."""
        number, moved_at = self._note["number"] + 1, watch.position.moved_at
        self._asked_at, answers = positions.clock(), []
        with signals.suppress(Exception):  # then it can still speak for itself
            if not self._channel.is_first_in_the_job(f"{_TOPIC} {number}", rank_0_first=False):
                self._note = {"number": number, "state": "claimed"}
                return False
            self._post(watch, number=number, state="asked")
            answers = self._collect(number, tick)
        own = watch.whereabouts()
        everyone = [own, *answers, *_frozen_on_this_machine(watch, answers)]
        heard = {each.rank for each in everyone if each.role == own.role}
        unheard = [rank for rank in range(self._channel.size()) if rank not in heard] if own.rank is not None else []
        if watch.position.moved_at != moved_at or not is_stalled(everyone, bool(unheard) and _may_be_slow(watch)):
            self.withdraw(watch)
            return False
        self._report(watch, Stall(processes=[watch.in_detail(own), *everyone[1:]], unheard=unheard), number)
        return True

    def withdraw(self, watch: Watch) -> None:
        """Tell the others that the job is not stalled."""
        self._post(watch, number=self._note["number"], state="moving")

    def _report(self, watch: Watch, stall: Stall, number: int) -> None:
        awaited = [(each.role, each.rank) for each in stalled.awaited(stall)]
        stop = ""
        try:
            watch.run.emit(stall, watch.place)
        except GuardError as error:
            stop = str(error)
        self._post(watch, number=number, state="reported", awaited=[list(each) for each in awaited[:100]], stop=stop)

    def _post(self, watch: Watch, **note: Any) -> None:
        self._take(note, watch)
        self._try_to_post(_TOPIC, note)

    def _try_to_post(self, topic: str, note: dict[str, Any]) -> None:
        with signals.suppress(Exception):  # the store may have gone
            self._channel.post(topic, note)

    def _take(self, note: dict[str, Any], watch: Watch) -> None:
        self._note, self._asked_at = note, positions.clock()
        watch.state.is_stalled = note["state"] == "reported"
        watch.state.is_awaited = [watch.role, self._channel.rank()] in note.get("awaited", ())

    def _answer(self, watch: Watch) -> None:
        """The details may take longer than the one who asks will wait, so they follow."""
        topic, number, answer = f"{_ANSWERS}/{self._name}", {"number": self._note["number"]}, watch.whereabouts()
        self._try_to_post(topic, vars(answer) | number)
        if (detailed := watch.in_detail(answer)).rows or detailed.childs_place:
            self._try_to_post(topic, vars(detailed) | number)

    def _collect(self, number: int, tick: float) -> list[Whereabouts]:
        """Only of ranks is it known how many there are."""
        channel, answers = self._channel, []
        for _ in range(2) if channel.has_company() else ():
            self._sleep(max(3 * tick, _SHORTEST_PATIENCE) / 2)
            notes = [note for note in channel.read_all(_ANSWERS).values() if note["number"] == number]
            answers = [Whereabouts(**{name: note[name] for name in _FIELDS if name in note}) for note in notes]
            if len(answers) == channel.size() - 1 and not channel.reaches_workers():
                break
        return answers


def is_stalled(everyone: Sequence[Whereabouts], someone_may_be_slow: bool = False) -> bool:
    """Return whether no process is at work. One that has not answered may be slow in a phase that is new."""
    if any(each.is_debugged for each in everyone):
        return False
    for role in {each.role for each in everyone if each.timeout}:
        ranks = [each for each in everyone if each.role == role]
        # Otherwise they all do the same slow thing, and the timeout does not apply.
        if (
            any(each.timeout and each.is_in_a_collective for each in ranks)
            or len({(*each.places,) for each in ranks}) > 1
        ):
            return True
    limits = [each.limit for each in everyone if not each.role]
    return bool(limits) and not someone_may_be_slow and min(each.silent for each in everyone) > max(limits)


def say_that_it_moves_again(seconds: float) -> None:
    log.emit(logging.WARNING, f"rlguard: the run moves again, after {phases.duration(seconds)}")


def whereabouts_of_frozen(state: Snapshot) -> Whereabouts | None:
    """Return where a process on this machine is that cannot say so itself."""
    threads = frozen.stacks_of(state.process, state.stack_signal, state.stack_descriptor)
    if not threads:
        return None
    return Whereabouts(
        state.role,
        state.rank,
        state.step,
        state.steps,
        state.phase,
        time.time() - state.moved,
        state.limit,
        state.usual,
        stacks.places(threads, state.thread),
        is_debugged=stacks.is_debugged(threads),
        holds_the_gil=True,
    )


def others_on_this_machine(watch: Watch) -> list[Snapshot]:
    """Return the states of this job's other live processes. A log folder may also hold those of another job."""
    folder, found = settings.active.log_dir if settings.active else None, []
    prefix = f"rlguard-{watch.state.host}-"
    with signals.suppress(OSError):
        for name in os.listdir(folder) if folder else ():
            if name.startswith(prefix) and name.endswith(snapshot.SUFFIX):
                with signals.suppress(OSError, ValueError, TypeError, KeyError):
                    found.append(snapshot.read(os.path.join(folder or "", name)))
    alive = (each for each in found if each.pid != os.getpid() and processes.is_alive(each.process))
    return [each for each in alive if each.job == watch.state.job and processes.parent(each.pid) == os.getppid()]


def _frozen_on_this_machine(watch: Watch, answers: Sequence[Whereabouts]) -> list[Whereabouts]:
    if not watch.run.channel.has_company():
        return []
    silent = (each for each in others_on_this_machine(watch) if time.time() - each.seen > 2 * _SHORTEST_PATIENCE)
    heard = {(each.role, each.rank) for each in answers if each.rank is not None}
    return list(filter(None, (whereabouts_of_frozen(each) for each in silent if (each.role, each.rank) not in heard)))


def _may_be_slow(watch: Watch) -> bool:
    """Only rank 0 writes the first checkpoint, and may hold the GIL meanwhile."""
    position = watch.position
    return position.had_a_new_phase and not position.chosen_limit() and watch.silence() < positions.FIRST_TIME_LIMIT
