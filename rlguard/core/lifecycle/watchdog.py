"""One thread looks after all the watches of this process, for as long as there are any."""

import atexit
import logging
import os
import signal
import sys
import threading
import time

from rlguard.core import settings, signals
from rlguard.core.channel import Channel
from rlguard.core.lifecycle import inquiry, processes
from rlguard.core.lifecycle import position as positions
from rlguard.core.lifecycle.inquiry import Inquiry
from rlguard.core.lifecycle.watch import Watch
from rlguard.output import log, record
from rlguard.rules.lifecycle import stalled

THREAD = "rlguard-watchdog"
_LONGEST_TICK, _SHORTEST_TICK = 2.0, 0.05
_LAST_WORDS = 2 * _LONGEST_TICK + 1
"""Seconds in which the job's other processes learn that it ends. This one may hold their store."""


class Watchdog:
    def __init__(self) -> None:
        self.watches: list[Watch] = []
        self._inquiries: dict[Channel, Inquiry] = {}
        self._reported: tuple[Watch, float] | None = None
        """The watch whose stall this process has reported, and when it had last moved."""
        self._overdue_ticks = 0
        self._looked_at, self._cpu_time = positions.clock(), time.process_time()
        self._lock = threading.RLock()
        self._thread: threading.Thread | None = None
        self._has_failed = False
        self._rest = threading.Event()

    def add(self, watch: Watch) -> None:
        with self._lock:
            self.watches = [*self.watches, watch]
            if self._thread is None and not self._has_failed:
                self._rest = threading.Event()
                self._looked_at, self._cpu_time = positions.clock(), time.process_time()
                self._thread = threading.Thread(target=self._work, args=[self._rest], name=THREAD, daemon=True)
                self._thread.start()

    def remove(self, watch: Watch, has_finished: bool) -> None:
        with self._lock:
            self.watches = [each for each in self.watches if each is not watch]
            if not self.watches:
                self._rest.set()
                self._thread = None
        for outer in self.watches:  # it may have waited for that one
            outer.position.move()
        if self._reported and self._reported[0] is watch:
            self._withdraw(aloud=has_finished)

    def stop(self) -> None:
        """A thread that is in a library's code when the interpreter shuts down can abort the process."""
        with self._lock:
            self._rest.set()
            self.watches, self._thread = [], None
        for thread in threading.enumerate():
            if thread.name == THREAD and thread is not threading.current_thread():
                thread.join(_LONGEST_TICK)

    def tick_length(self) -> float:
        return max(min([_LONGEST_TICK, *(each.pace() / 20 for each in self.watches)]), _SHORTEST_TICK)

    def tick(self) -> None:
        watches = self.watches
        self._leave_out_a_suspension(watches)
        for each in watches:
            each.timeout = each.run.channel.timeout()
            each.sample()
            each.beat()
        if self._reported and self._reported[0].position.moved_at != self._reported[1]:
            self._withdraw(aloud=True)
        if watches and settings.active and settings.active.is_on(stalled.RULE.name):
            # A trainer that runs inside another's callback keeps that one waiting.
            self._look_after(max(watches, key=lambda each: (not each.role, each.position.moved_at)))
        self._looked_at, self._cpu_time = positions.clock(), time.process_time()

    def _work(self, rest: threading.Event) -> None:
        if hasattr(signal, "pthread_sigmask"):  # they are for the user's threads
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            while not rest.wait(self.tick_length()):
                self.tick()
        except Exception as error:
            self._has_failed, reason = True, log.describe_bug(error)
            record.failure(stalled.RULE.name, reason, rules=[stalled.RULE.name])
            log.notice(f"the rule {stalled.RULE.name} stands down and the run goes on without it: {reason}")

    def _leave_out_a_suspension(self, watches: list[Watch]) -> None:
        """This thread also comes late if another has held the GIL, but then the process has used that time."""
        late = positions.clock() - self._looked_at - self.tick_length()
        if late > _LONGEST_TICK / 2 and time.process_time() - self._cpu_time < late / 4:
            for each in watches:
                each.position.leave_out(late)

    def _look_after(self, watch: Watch) -> None:
        channel = watch.run.channel
        is_quick = positions.clock() - watch.position.step_began_at < watch.pace() / 2
        if not channel.reaches_workers() if watch.role else is_quick:  # nobody can be asking
            watch.state.is_stalled = watch.state.is_awaited = False
            return
        asking = self._inquiries.setdefault(channel, Inquiry(channel))
        stop = asking.follow(watch)
        self._overdue_ticks = self._overdue_ticks + 1 if watch.is_overdue() else 0
        # Rank 0 gets a start, as launchers may show only its output.
        is_its_turn = not stop and self._overdue_ticks > (2 if channel.rank() else 0) and asking.is_due(watch)
        moved_at = watch.position.moved_at
        if is_its_turn and asking.ask(watch, self.tick_length()):
            self._reported, stop = (watch, moved_at), asking.follow(watch)
            watch.beat()
        if stop:
            self._end_the_job(watch, stop)

    def _withdraw(self, aloud: bool) -> None:
        reported, self._reported = self._reported, None
        if reported:
            watch, moved_at = reported
            self._inquiries[watch.run.channel].withdraw(watch)
            if aloud:
                pause = (watch.position.moved_at if watch in self.watches else positions.clock()) - moved_at
                inquiry.say_that_it_moves_again(pause)

    def _end_the_job(self, watch: Watch, message: str) -> None:
        """No exception reaches a thread that waits in a library, so the process ends itself."""
        try:
            is_the_speaker = self._reported is not None
            if not is_the_speaker:
                log.emit(logging.ERROR, f"{message.partition(chr(10))[0]}; this process ends with the job")
            for each in self.watches:
                each.end(outcome="stopped", rule=stalled.RULE.name)
            record.settle()
            if is_the_speaker and watch.run.channel.has_company():
                time.sleep(min(_LAST_WORDS, 10 * self.tick_length() + 2))
                for other in inquiry.others_on_this_machine(watch):  # they hold the GIL, and have not heard
                    _send(other.pid, signal.SIGKILL)
            for pid in processes.descendants(os.getpid()):
                _send(pid, signal.SIGTERM)
            for stream in (sys.stderr, sys.stdout):  # the stalled thread may hold their locks
                (flushing := threading.Thread(target=stream.flush, daemon=True)).start()
                flushing.join(1)
        finally:
            os._exit(1)


def _send(pid: int, number: int) -> None:
    with signals.suppress(OSError):
        os.kill(pid, number)


of_this_process = Watchdog()


def _start_afresh() -> None:
    """A forked child has no such thread, and must not write its parent's position."""
    global of_this_process
    for watch in of_this_process.watches:
        watch.position.on_change = watch.position.on_ended_steps = watch.position.memory.on_reading = None
        watch.run.own_past.run = ""
    of_this_process = Watchdog()


@atexit.register
def stop() -> None:
    with signals.suppress(RuntimeError):
        of_this_process.stop()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_afresh)
