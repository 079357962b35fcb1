"""Stalls of a second or so in real processes, and what rlguard must leave alone while it looks for them."""

import json
import os
import signal
import subprocess
import sys
import textwrap
import time

import pytest

from rlguard.core.lifecycle import processes
from tests.test_cli import cli

LOOP = """
import os, re, signal, subprocess, sys, time, rlguard

def judge():
{hang}

{before}
with rlguard.Run() as run:
    for step in range(1, 6):
        with run.phase("scoring"):
            if step == 3:
                judge()
        run.emit(rlguard.Step(step=step, gradient_norm=1.0))
{after}
"""
REGEX = """re.match(r"(\\d+\\s?)+$", "1" * 64 + "x")"""


@pytest.fixture
def script(tmp_path):
    def write(hang, before="", after=""):
        text = LOOP.format(hang=textwrap.indent(hang, "    "), before=textwrap.dedent(before), after=after)
        (tmp_path / "train.py").write_text(text)
        return [sys.executable, str(tmp_path / "train.py")]

    return write


def run(command, logs, **variables):
    done = cli("run", "--log-dir", logs, "--", *command, **{"RLGUARD_STALL_AFTER": "1s"} | variables)
    return done, json.loads(cli("report", logs, "--json").stdout)


def test_a_sleep_is_named_and_the_run_goes_on(script, tmp_path):
    done, report = run(script("time.sleep(2.5)"), tmp_path / "logs")
    assert (done.returncode, report["verdict"], report["ending"]["kind"]) == (0, "findings", "finished")
    assert "step 3, while scoring" in done.stderr and "it is at train.py:5 in judge" in done.stderr
    assert done.stderr.count("rlguard[stalled]") == done.stderr.count("the run moves again") == 1


@pytest.mark.parametrize("hang", ["time.sleep(600)", REGEX], ids=["asleep", "holding the GIL"])
def test_raise_ends_the_job_and_what_it_has_started(script, tmp_path, hang):
    child = 'print(subprocess.Popen(["sleep", "600"]).pid, flush=True)'
    done, report = run(script(hang, before=child), tmp_path / "logs", RLGUARD_RULES="stalled=raise")
    assert done.returncode == 1 and "train.py:5 in judge" in done.stderr, done.stderr
    assert ("holding the GIL" in done.stderr) == (hang == REGEX)
    assert report["ending"]["text"] == "the job was stopped by the rule stalled in step 3, while scoring"
    assert not processes.is_alive(processes.identity(int(done.stdout)))


def test_the_users_faulthandler_and_signals_stay_theirs(script, tmp_path):
    before = """
        import faulthandler
        taken = range(signal.SIGRTMAX - 12, signal.SIGRTMAX)
        [faulthandler.register(each, sys.stdout) for each in taken]
        faulthandler.enable()
        faulthandler.dump_traceback_later(6, exit=True)
        handlers = [signal.getsignal(each) for each in signal.valid_signals()]
    """
    hang = f"assert handlers == [signal.getsignal(each) for each in signal.valid_signals()]\n{REGEX}"
    done, _ = run(script(hang, before), tmp_path / "logs")
    assert "train.py:6 in judge, holding the GIL" in done.stderr and "Timeout (0:00:06)!" in done.stderr
    assert done.stdout == ""


def test_a_signal_that_the_user_takes_later_is_not_sent(script, tmp_path):
    hang = f"""
[signal.signal(each, signal.SIG_IGN if each % 2 else print) for each in range(signal.SIGRTMIN, signal.SIGRTMAX)]
time.sleep(0.3), signal.alarm(5)
{REGEX}"""
    done, report = run(script(hang), tmp_path / "logs")
    assert (done.stdout, report["ending"]["signal"]) == ("", "SIGALRM")


def test_a_process_that_is_suspended_is_quiet(script, tmp_path):
    hang = 'subprocess.Popen(f"sleep 4; kill -CONT {os.getpid()}", shell=True)\nos.kill(os.getpid(), signal.SIGSTOP)\n'
    done, report = run(script(hang + "time.sleep(0.5)"), tmp_path / "logs", RLGUARD_STALL_AFTER="2s")
    assert report["verdict"] == "clean", done.stderr


def test_pdb_is_quiet(script):
    variables = os.environ | {"RLGUARD": "1", "RLGUARD_STALL_AFTER": "0.5s"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(script("breakpoint()\npass"), env=variables, **pipes) as child:
        assert child.stdout.readline().startswith(">")
        time.sleep(2)
        assert child.communicate("continue\n")[1] == "" and child.returncode == 0


def test_a_signal_that_the_program_blocks_does_not_reach_the_watchdog(script, tmp_path):
    hang = """
time.sleep(0.2), signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
os.kill(os.getpid(), signal.SIGUSR1), time.sleep(0.2), print(int(signal.sigwait([signal.SIGUSR1])))"""
    done, _ = run(script(hang), tmp_path / "logs", RLGUARD_STALL_AFTER="1m")
    assert (done.returncode, done.stdout) == (0, f"{signal.SIGUSR1:d}\n")


def test_a_forked_worker_that_holds_up_the_loop_is_located(script, tmp_path):
    before = """
        from concurrent.futures import ProcessPoolExecutor
        def parse():
            time.sleep(3)
    """
    done, _ = run(script("with ProcessPoolExecutor(3) as pool: pool.submit(parse).result()", before), tmp_path / "logs")
    assert "it is at train.py:5 in judge, with a child process at train.py:10 in parse" in done.stderr, done.stderr
