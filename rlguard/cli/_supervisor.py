"""Looks after the job of `rlguard run` from outside, and records what no process can tell of itself.

That is the exit status, the order in which the processes die, and where one is that holds the GIL.
"""

import contextlib
import dataclasses
import os
import select
import signal
import threading
import time

from rlguard.cli._child import Exit
from rlguard.core import policy, settings
from rlguard.core.channel import Channel
from rlguard.core.errors import GuardError
from rlguard.core.lifecycle import inquiry, memory, processes
from rlguard.core.run import Run
from rlguard.events import Stall
from rlguard.output import log, record, snapshot
from rlguard.output.snapshot import Snapshot
from rlguard.rules.lifecycle import stalled

_TICK = 0.25
_OTHERS_FIRST = 15.0
"""Seconds for which the word is left to the job's other processes, as they can name the rank that they wait for."""
_BEATS = 3.0
"""Seconds within which a process shows that it is alive, unless it holds the GIL."""


@dataclasses.dataclass
class _Followed:
    state: Snapshot
    frozen_for: float = 0.0
    is_reported: bool = False


class Supervisor:
    def __init__(self, chosen: settings.Settings, own_folder: str | None) -> None:
        self._settings, self._folder = chosen, own_folder
        self._runs: dict[str, _Followed] = {}
        self._processes: dict[int, str] = {}
        """Their identities, by the descriptors that tell of their end."""
        self._is_over = threading.Event()
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._kills_before = processes.kills_for_memory()
        self._has_stopped_the_job = False
        self.record_file = ""

    def __enter__(self) -> "Supervisor":
        self._before, settings.active = settings.active, self._settings
        record.write("launch", began=time.time(), process=processes.identity(os.getpid()))
        self.record_file = record.current_file() or ""
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._is_over.set()
        self._thread.join()
        self._note_deaths(0)
        for descriptor in self._processes:
            os.close(descriptor)
        record.settle()
        settings.active = self._before

    def note_exit(self, end: Exit) -> int:
        """Return the exit code."""
        record.write(
            "landing",
            ended=time.time(),
            child=end.pid,
            code=end.code,
            signal=-end.returncode if end.returncode < 0 else None,
            received=end.received,
            host_peak=memory.host_peak(of_children=True),
            kills_for_memory=processes.kills_for_memory() - self._kills_before,
        )
        return 1 if self._has_stopped_the_job else end.code

    def _work(self) -> None:
        try:
            while self._folder and not self._is_over.is_set():
                before = time.monotonic()
                self._note_deaths(_TICK)
                # If this process was suspended, so was the job.
                self._look(self._folder, min(time.monotonic() - before, 4 * _TICK))
        except Exception as error:
            reason = log.describe_bug(error)
            record.failure("rlguard run", reason)
            log.notice(f"the job is no longer watched from outside, and goes on: {reason}")

    def _note_deaths(self, patience: float) -> None:
        if not self._processes:
            self._is_over.wait(patience)
            return
        waiting = select.poll()
        for descriptor in self._processes:
            waiting.register(descriptor, select.POLLIN)
        dead = [self._processes[descriptor] for descriptor, _ in waiting.poll(1000 * patience)]
        for process, number, when in [(each, processes.fatal_signal(each), time.time()) for each in dead]:
            record.write("death", process=process, signal=number, died=when)
        for descriptor in [descriptor for descriptor, process in self._processes.items() if process in dead]:
            del self._processes[descriptor]
            os.close(descriptor)

    def _look(self, folder: str, passed: float) -> None:
        self._read_positions(folder, passed)
        is_known = any(each.state.is_stalled for each in self._runs.values())
        pids = {each.state.pid for each in self._runs.values()}
        for each in sorted(self._runs.values(), key=lambda each: -each.state.moved):
            state = each.state
            grace = _OTHERS_FIRST if state.ranks > 1 else 0
            silent = each.frozen_for + max(state.seen - state.moved, 0)
            is_overdue = each.frozen_for > _BEATS and silent > state.limit + grace
            if state.pid in pids and not state.role and is_overdue and not (is_known or each.is_reported):
                each.is_reported = is_known = self._report(state)
                each.frozen_for *= each.is_reported
            if not state.role:  # an outer run only waits for the one that has moved last
                pids.discard(state.pid)

    def _read_positions(self, folder: str, passed: float) -> None:
        found = {}
        for name in os.listdir(folder) if os.path.isdir(folder) else ():
            link = os.path.join(folder, name)
            with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
                if name.endswith(".link") and not os.path.exists(link):
                    os.remove(link)
                elif name.endswith(".link") and processes.is_alive((state := snapshot.read(link)).process):
                    found[name] = state
        for name, state in found.items():
            each = self._runs.setdefault(name, _Followed(state))
            if (state.seen, state.moved) != (each.state.seen, each.state.moved):
                each.frozen_for = 0.0
            elif not processes.is_suspended(state.pid):
                each.frozen_for += passed
            if each.is_reported and state.moved != each.state.moved:
                each.is_reported = False
                inquiry.say_that_it_moves_again(state.moved - each.state.moved)
            each.state = state
            if state.process not in self._processes.values():
                with contextlib.suppress(OSError, AttributeError):  # it needs Linux 5.3
                    self._processes[os.pidfd_open(state.pid)] = state.process
        for name in self._runs.keys() - found.keys():
            if (gone := self._runs.pop(name)).is_reported and processes.is_alive(gone.state.process):
                inquiry.say_that_it_moves_again(time.time() - gone.state.moved)

    def _report(self, state: Snapshot) -> bool:
        if not self._settings.is_on(stalled.RULE.name):
            return False
        if (frozen := inquiry.whereabouts_of_frozen(state)) is None or frozen.is_debugged:
            return False
        stall = Stall(processes=[frozen])
        try:
            policy.judge(stalled.found(stall), policy.Scene(state.trainer, Run(Channel()), stall))
        except GuardError:
            record.write(
                "end", **vars(state) | {"outcome": "stopped", "rule": stalled.RULE.name, "failed": time.time()}
            )
            self._has_stopped_the_job = True
            for pid in processes.descendants(os.getpid()):
                with contextlib.suppress(OSError):  # no handler of Python's would run in that one
                    os.kill(pid, signal.SIGKILL if pid == state.pid else signal.SIGTERM)
        return True
