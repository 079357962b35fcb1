"""A Watch lasts while a run is under way in this process. It keeps the record up to date, and can tell where it is."""

import dataclasses
import os
import platform
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from rlguard.core import settings, signals
from rlguard.core.lifecycle import frozen, memory, processes, stacks
from rlguard.core.lifecycle import position as positions
from rlguard.core.lifecycle.position import FIRST_TIME_LIMIT, SHORTEST_LIMIT
from rlguard.core.run import Run
from rlguard.events import Whereabouts
from rlguard.output import record, snapshot
from rlguard.output.record_file import LAUNCHERS_FOLDER
from rlguard.output.snapshot import PositionFile, Snapshot
from rlguard.rules.phases import SCORING

_BEFORE_THE_TIMEOUT = 0.75
"""After this share of the process group's timeout, there is still time to ask the other ranks."""
_SAMPLES, _PLACES_AT_WORK = 20, 5
"""A thread that was at so many places in its latest samples is computing. One that polls is at one or two."""
_MOST_ROWS = 20
LAUNCHER = "launcher"
"""A process in this role only waits for the job, and ends it if told to."""


class Watch:
    def __init__(self, run: Run, place: str, is_guarding: Callable[[], bool], role: str, is_training: bool) -> None:
        """`is_guarding` turns False if whatever reports the phases has stopped doing so."""
        self.run, self.position, self.place, self.is_guarding = run, run.position, place, is_guarding
        self.role, self.is_training = role, is_training
        self.thread = threading.get_ident()
        self.timeout: float | None = None
        """That of the process group."""
        self._samples: deque[stacks.Stack] = deque(maxlen=_SAMPLES)
        self._still_since = self._sampled_after = self._longest_still = self._still = 0.0
        now, pid = time.time(), os.getpid()
        self.state = Snapshot(os.urandom(6).hex(), platform.node(), pid, now, now, processes.identity(pid))
        self.state.role, self.state.is_training, self.state.trainer = role, is_training, place
        self.state.job = run.channel.job()
        self.state.notes_its_exit = not (run.channel.reaches_workers() or record.is_a_child_worker())
        self._lock = threading.RLock()
        self._file: PositionFile | None = None

    def begin(self) -> None:
        if not (settings.active and (folder := settings.active.log_dir)):
            return
        self._refresh()
        if self.is_training:
            record.write("begin", **vars(self.state))
        if hasattr(os, "pwrite"):
            name = f"rlguard-{self.state.host}-{self.state.pid}-{self.state.id}{snapshot.SUFFIX}"
            self._file = PositionFile(os.path.join(folder, name))
            self.position.on_change, self.position.memory.on_reading = self._write_position, self.beat
            self._write_position()
            self.beat()
            if launchers := os.environ.get(LAUNCHERS_FOLDER):
                with signals.suppress(OSError):  # another node has no such folder
                    os.symlink(self._file.path, os.path.join(launchers, f"{self.state.id}.link"))

    def beat(self) -> None:
        """Show that the process is alive, and write what changes seldom."""
        with self._lock:
            if self._file:
                self._refresh()
                self.state.stack_signal, self.state.stack_descriptor = frozen.handle() or (0, 0)
                self._file.write(self.state)

    def note_failure(self, **fields: Any) -> None:
        """Note an exception that has left a worker, which lives on."""
        self.state = dataclasses.replace(self.state, is_secondary=False, failed=time.time())
        vars(self.state).update(fields)
        self.beat()

    def end(self, **fields: Any) -> None:
        """`fields` are those of the Snapshot that give the outcome."""
        with self._lock:
            file, self._file = self._file, None
            self.position.on_change = self.position.memory.on_reading = None
            if self.state.outcome and not self.role:
                return
            self._refresh()
            self.state = dataclasses.replace(self.state, failed=time.time(), **fields)
            if self.is_training or self.state.outcome not in ("finished", "unwatched"):
                record.write("end", **vars(self.state))
            if file:
                is_lost = self.is_training and not record.is_complete()
                if is_lost:  # the file has its room on a full disk already
                    file.write_position(self.state.step, self.state.phase, self.state.moved, 0)
                    file.write(self.state)
                file.close(keep=is_lost)

    def pace(self) -> float:
        """Return the shortest time after which any rank of this job may take it for stalled."""
        chosen = settings.active.stall_seconds if settings.active else None
        return min(chosen or SHORTEST_LIMIT, SHORTEST_LIMIT, _BEFORE_THE_TIMEOUT * (self.timeout or FIRST_TIME_LIMIT))

    def silence(self) -> float:
        return positions.clock() - self.position.moved_at

    def sample(self) -> None:
        """Look where the thread is, once it has been silent for a while."""
        if self._sampled_after != (moved_at := self.position.moved_at):
            self._sampled_after = self._still_since = moved_at
            self._longest_still, self._still = max(self._longest_still, self._still), 0.0
            self._samples.clear()
            self.state.waits_at = ""
        if self.silence() < min(self.pace() / 4, 10):
            return
        stack = stacks.of_thread(self.thread)
        if self._samples and stack != self._samples[-1]:
            self._longest_still, self._still_since = max(self._longest_still, self._still), positions.clock()
        self._samples.append(stack)
        self._still = positions.clock() - self._still_since
        self.state.waits_at = "".join(stacks.places({self.thread: stack}, self.thread))

    def limit(self) -> float:
        """A callback's own evaluation and a recompilation have no phase, and show only as a thread at work.

        A reward function gets no such grace, because a parser that never ends looks the same.
        """
        position = self.position
        is_at_work = len(set(self._samples)) >= _PLACES_AT_WORK and position.phase != SCORING
        return max(position.limit(), FIRST_TIME_LIMIT if is_at_work and not position.chosen_limit() else 0)

    def is_near_the_timeout(self) -> bool:
        """The timeout counts the time in one collective, in which the thread stands at one line."""
        if not self.timeout or self._longest_still > self.timeout:
            return False
        return self._still > max(_BEFORE_THE_TIMEOUT * self.timeout, (self._longest_still + self.timeout) / 2)

    def is_overdue(self) -> bool:
        """Only the process that runs the loop knows how long its workers may be idle."""
        return self.is_guarding() and (self.is_near_the_timeout() or (not self.role and self.silence() > self.limit()))

    def whereabouts(self) -> Whereabouts:
        position, threads = self.position, stacks.of_threads()
        outstanding = list(position.outstanding.copy().values())
        tasks = stacks.of_tasks(each.task for each in outstanding if each.task) or stacks.of_users_tasks()
        return Whereabouts(
            self.role,
            self.run.channel.rank(),
            position.step,
            position.steps,
            position.phase,
            self.silence(),
            self.limit() if self.is_guarding() else FIRST_TIME_LIMIT + self.silence(),
            position.usual(),
            stacks.places(threads, self.thread, tasks),
            is_in_a_collective=stacks.is_in_a_collective(threads.get(self.thread, ())),
            is_debugged=stacks.is_debugged(threads),
            timeout=self.timeout if self.is_near_the_timeout() else None,
            outstanding=sum(each.number for each in outstanding),
        )

    def in_detail(self, known: Whereabouts) -> Whereabouts:
        """Add what takes long to find: the outstanding rollouts' rows, and where the forked children are."""
        with signals.suppress(Exception):  # the stall matters more than its details
            rows = {row for each in self.position.outstanding.copy().values() for row in each.rows() or ()}
            known = dataclasses.replace(known, rows=sorted(row for row in rows if row is not None)[:_MOST_ROWS])
        is_stuck = known.silent > (self.pace() if self.role else known.limit) and not (
            known.is_in_a_collective or known.is_debugged
        )
        if is_stuck and self._file and (handle := frozen.handle()):
            place = stacks.place_among_children(frozen.stacks_of_children(*handle))
            known = dataclasses.replace(known, childs_place=place)
        return known

    def _write_position(self) -> None:
        if file := self._file:
            position = self.position
            file.write_position(position.step, position.phase, time.time(), position.limit())

    def _refresh(self) -> None:
        state, position, channel = self.state, self.position, self.run.channel
        if (rank := channel.rank()) is not None:  # the process group may be gone by the end
            state.rank, state.ranks = rank, channel.size()
        state.seen, state.thread = time.time(), self.thread
        state.step, state.steps, state.phase = position.step, position.steps, position.phase
        state.moved, state.usual = state.seen - self.silence(), position.usual()
        state.host_peak, state.gpu_peak = memory.host_peak(), position.memory.gpu_peak()
        state.checkpoint_step, state.checkpoint = position.checkpoint or (0, None)
        state.time_by_phase = position.time_by_phase()
