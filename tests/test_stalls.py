"""When one process takes its run for stalled, on a clock that the test moves. test_real_stalls.py has real ones."""

import asyncio
import bdb
import concurrent.futures
import sys
import threading

import pytest

import rlguard
from rlguard.core import settings
from rlguard.core.lifecycle import position, watchdog
from rlguard.core.lifecycle.position import Outstanding
from tests.clocked import HOUR, MINUTE, Clock, Loop


@pytest.fixture
def clock(monkeypatch):
    yield Clock(monkeypatch)
    while Loop.started:
        Loop.started.pop().finish()


def messages():
    return [finding.message for finding in rlguard.findings() if finding.rule == "stalled"]


def steps(run, clock, seconds, phase="generation", first=1):
    for step, each in enumerate(seconds, first):
        with run.phase(phase):
            clock.wait(each)
        run.emit(rlguard.Step(step=step, gradient_norm=1.0))


def stuck_after(clock, seconds, phase="generation", **options):
    """Return a loop that has taken steps of these lengths, and now waits in a further one."""
    rlguard.install(**options)

    def body(pause):
        with rlguard.Run() as run:
            for step, each in enumerate(seconds, 1):
                with run.phase("generation"):
                    clock.now += each
                run.emit(rlguard.Step(step=step, gradient_norm=1.0))
            watchdog.of_this_process._looked_at = clock.now
            with run.phase(phase):
                pause()
            pause()

    return Loop(body)


@pytest.mark.parametrize(
    ("seconds", "limit"),
    [
        ([1, 1, 1], 3 * MINUTE),
        ([100, 100, 100], 500),
        ([1500, 100, 100], 500),  # the first time has compiled
        ([100, 100, 900, 100, 100], 1800),
        ([400], 2000),
        ([], HOUR),
    ],
)
def test_the_limit_comes_from_the_run(clock, seconds, limit):
    stuck_after(clock, seconds)
    clock.wait(limit - 3)
    assert messages() == []
    clock.wait(6)
    assert len(messages()) == 1


def test_the_message_and_the_line_when_it_moves_again(clock, capsys):
    loop = stuck_after(clock, [20, 30, 30, 30])
    clock.wait(2 * HOUR)
    (message,) = messages()
    assert "nothing has moved for 3 min 2 s; this phase usually takes 30 s" in message
    assert "step 5, in the phase 'generation'" in message and "it is at clocked.py:" in message
    loop.go_on()
    clock.wait(10)
    assert capsys.readouterr().err == f"{message}\nrlguard: the run moves again, after 2 h\n"


def test_a_phase_that_comes_for_the_first_time_has_an_hour(clock):
    stuck_after(clock, [1, 1, 1], phase="evaluation")
    clock.wait(HOUR - 3)
    assert messages() == []
    clock.wait(6)
    assert "has not been timed before" in messages()[0]


@pytest.mark.parametrize("after", ["90s", "1m30s", "1.5 MIN", 90])
def test_the_users_limit_replaces_it(clock, after):
    stuck_after(clock, [1000, 1000], phase="evaluation", stall_after=after)
    clock.wait(88)
    assert messages() == []
    clock.wait(5)
    assert len(messages()) == 1 and settings.active.variables()["RLGUARD_STALL_AFTER"] == "90.0s"


@pytest.mark.parametrize("text", ["20", "soon", "0s", "-5s", "5 ms", "1e999s", True])
def test_a_limit_that_is_no_time(text):
    with pytest.raises(ValueError, match="not a time such as 90s"):
        rlguard.install(stall_after=text)


def test_the_users_limit_leaves_the_loading_alone(clock):
    rlguard.install(stall_after="10s")
    with rlguard.Run():
        clock.wait(30 * MINUTE)
    assert messages() == []


def test_a_rule_that_is_off(clock):
    stuck_after(clock, [1, 1], rules="stalled=off")
    clock.wait(10 * MINUTE)
    assert messages() == []


def test_nothing_is_watched_between_two_runs(clock):
    rlguard.install()
    for _ in range(2):
        with rlguard.Run() as run:
            steps(run, clock, [1, 1, 1])
        clock.wait(2 * HOUR)
    assert messages() == []


def test_a_run_inside_another_keeps_that_one_waiting(clock):
    rlguard.install()
    with rlguard.Run() as outer:
        steps(outer, clock, [1, 1, 1])
        with outer.phase("generation"):
            with rlguard.Run() as inner:
                steps(inner, clock, [MINUTE] * 10)
            clock.wait(MINUTE)
    assert messages() == []


def test_a_suspended_process(clock):
    stuck_after(clock, [1, 1, 1])
    clock.wait(MINUTE)
    clock.now += 5 * HOUR
    clock.wait(MINUTE)
    assert messages() == []
    clock.wait(70)
    assert "nothing has moved for 3 min" in messages()[0]


@pytest.mark.parametrize("halts", [True, False])
def test_a_debugger_that_has_halted_and_one_that_only_runs_the_program(clock, halts):
    rlguard.install(stall_after="1m")

    def body(pause):
        class Debugger(bdb.Bdb):
            def user_line(self, frame):
                if halts:
                    pause()
                self.set_continue()

        with rlguard.Run() as run, run.phase("generation"):
            Debugger().run("pause()", {"pause": pause})

    Loop(body)
    clock.wait(10 * MINUTE)
    assert len(messages()) == (0 if halts else 1)


@pytest.mark.parametrize(
    ("phase", "places", "is_quiet"), [("work", 8, True), ("work", 2, False), ("scoring", 8, False)]
)
def test_a_thread_that_computes_is_told_from_one_that_polls(clock, phase, places, is_quiet):
    rlguard.install()

    def body(pause):
        def at_depth(depth):
            return at_depth(depth - 1) if depth else pause()

        with rlguard.Run() as run:
            for step in (1, 2):
                with run.phase(phase):
                    run.emit(rlguard.Step(step=step))
            with run.phase(phase):
                for turn in range(400):
                    at_depth(turn % places)

    clock.wait(10 * MINUTE, Loop(body).go_on)
    assert (messages() == []) == is_quiet


def test_a_long_tail_is_quiet_while_it_shrinks(clock):
    stuck_after(clock, [30, 30, 30])
    (watch,) = watchdog.of_this_process.watches
    watch.position.outstanding.update({row: Outstanding(1, lambda row=row: [row]) for row in range(20)})
    for row in range(18):
        clock.wait(2 * MINUTE)
        del watch.position.outstanding[row]
        watch.position.move()
    assert messages() == []
    clock.wait(4 * MINUTE)
    assert "2 rollouts are outstanding, of dataset rows 18, 19" in messages()[0]


@pytest.mark.parametrize("kind", ["thread", "coroutine"])
def test_the_users_code_is_found_in_a_job_that_the_loop_waits_for(clock, kind):
    rlguard.install(stall_after="1m")
    release = threading.Event()

    def body(pause):
        def judge():
            pause()

        async def ask():
            asyncio.get_running_loop().call_soon(pause.__self__._done.put, None)
            await asyncio.sleep(3600)

        async def wait_for_it():
            task = asyncio.create_task(ask())
            await asyncio.to_thread(release.wait)
            task.cancel()

        with rlguard.Run() as run, run.phase("scoring"), concurrent.futures.ThreadPoolExecutor() as pool:
            pool.submit(judge).result() if kind == "thread" else asyncio.run(wait_for_it())

    loop = Loop(body)
    clock.wait(2 * MINUTE)
    release.set(), loop.go_on()
    assert (" in pause" if kind == "thread" else " in ask") in messages()[0]


def test_without_steps_a_phase_that_comes_again_has_its_history(clock):
    rlguard.install()
    with rlguard.Run() as run:
        for seconds in (1, 1, 1, 4 * MINUTE):
            with run.phase("scoring"):
                clock.wait(seconds)
    assert len(messages()) == 1


def test_phases_with_ever_new_names_take_bounded_memory(clock):
    rlguard.install()
    with rlguard.Run() as run:
        for step in range(1, 500):
            steps(run, clock, [0], phase=f"step {step}", first=step)
        assert len(run._run.position._history) == position._MOST_PHASES


def test_a_bug_in_the_watchdog_costs_one_warning(monkeypatch, contained, capsys):
    ticked = threading.Event()
    monkeypatch.setattr(watchdog, "of_this_process", watchdog.Watchdog())
    monkeypatch.setattr(watchdog.Watchdog, "tick", lambda _: (ticked.set(), 1 / 0))
    rlguard.install(stall_after="1s")
    with rlguard.Run():
        assert ticked.wait(20)
        watchdog.of_this_process._thread.join()
    assert "the rule stalled stands down" in capsys.readouterr().err and contained.pop()


def test_no_thread_is_left_after_a_run():
    rlguard.install()
    with rlguard.Run():
        (thread,) = [watchdog.of_this_process._thread]
    thread.join(20)
    assert not thread.is_alive() and sys.gettrace() is None
