"""A signal reaches the user's code once, and so does the exception that their handler raises."""

import ast
import contextlib
import functools
import math
import os
import pty
import select
import signal
import subprocess
import sys
import time

import pytest

import rlguard
from tests import interrupting
from tests.test_architecture import SOURCES, within
from tests.test_cli import RLGUARD


@pytest.mark.parametrize("kind", [TimeoutError, ValueError, SystemExit])
def test_a_handlers_exception_comes_out_of_every_line_of_a_guard(toyrl, tmp_path, kind):
    rlguard.install()
    from toyrl.core import total
    from toyrl.loop import Trainer

    rlguard.rule("acme/any", on=rlguard.Rollouts)(lambda rollouts: rlguard.Fault("any", rows=rollouts.lengths[:0]))

    def action():
        total([13, -1])
        Trainer().step([math.nan, 1.0, 0.0, 2.0])
        with contextlib.suppress(TypeError):
            total(["text"])

    def install():
        rlguard.uninstall()
        rlguard.install(log_dir=tmp_path, evidence=True)

    tried, swallowed = interrupting.at_each_place(action, install, kind)
    assert tried > 300 and swallowed == []


class Preempted(Exception):
    pass


def forgets_its_arguments(number, frame):
    del number, frame
    raise Preempted


def removes_itself(*arguments):
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    raise Preempted


class Handler:
    def __call__(self, number, frame, reason=""):
        raise Preempted


@pytest.mark.parametrize(
    "handler",
    [forgets_its_arguments, removes_itself, Handler(), Handler().__call__, functools.partial(Handler(), reason="x")],
)
def test_each_kind_of_handler(toyrl, handler):
    class Slow(int):
        def __lt__(self, other):  # only the guard compares
            signal.raise_signal(signal.SIGUSR1)

    rlguard.install()
    from toyrl.core import total

    with interrupting.handled_by(handler), pytest.raises(Preempted):
        total([Slow(1)])
    assert total([5, -1]) == 5


def test_every_broad_except_in_a_training_process_passes_a_handlers_exception_on():
    exempt = ("rlguard.adapters.ray._actors", "rlguard.core.signals")  # the first also runs where rlguard is absent
    exempt += ("rlguard.core.lifecycle.watchdog",)  # handlers run only in the main thread
    passing = ("pass_on(", "stand_down(", "_contain(", "raise")
    for name, tree in SOURCES.items():
        if within(name, "rlguard.core", "rlguard.patch", "rlguard.output", "rlguard.adapters") and name not in exempt:
            assert "contextlib.suppress" not in ast.unparse(tree), name
            for handler in (node for node in ast.walk(tree) if isinstance(node, ast.ExceptHandler)):
                if "Exception" in ast.unparse(handler.type):
                    assert any(word in ast.unparse(handler) for word in passing), (name, handler.lineno)


COUNTS_SIGNALS = """
import os, signal, sys, time
got = []
signal.alarm(60)
signal.signal(int(sys.argv[1]), lambda *_: got.append(None))
if sys.argv[2:]:
    os.setpgid(0, 0)
print("ready", flush=True)
while not got:
    time.sleep(0.01)
time.sleep(0.8)
print(len(got))
"""


@contextlib.contextmanager
def job(number, *more):
    """Gives `rlguard run` and the ids of its children, once they are all there."""
    command = [*RLGUARD, "run", "--", sys.executable, "-c", COUNTS_SIGNALS, str(int(number)), *more]
    default = functools.partial(signal.signal, number, signal.SIG_DFL)  # a background job inherits SIGINT ignored
    with subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True, preexec_fn=default) as process:
        process.stdout.readline()
        wait_for(lambda: len(children_of(process.pid)) == 2)
        yield process, children_of(process.pid)


def children_of(pid):
    found = []
    for other in filter(str.isdecimal, os.listdir("/proc")):
        found += [int(other)] if status_of(other)[1:2] == [str(pid)] else []
    return found


def status_of(pid):
    """The state, the parent and so on. Nothing if it has gone."""
    with contextlib.suppress(OSError), open(f"/proc/{pid}/stat") as file:
        return file.read().rpartition(")")[2].split()
    return []


def wait_for(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


SENDERS = {
    "the group": lambda pid, children: [-pid],
    "rlguard alone": lambda pid, children: [pid],
    "each process, as Slurm does": lambda pid, children: [pid, *children],
    "rlguard and then the group, as `timeout` does": lambda pid, children: [pid, -pid],
}


@pytest.mark.parametrize("sender", SENDERS)
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_the_job_gets_a_signal_once(sender, number):
    with job(number) as (process, children):
        for pid in SENDERS[sender](process.pid, children):
            os.kill(pid, number)
        assert (process.stdout.read(), process.wait()) == (b"1\n", 0)


def test_a_job_that_has_left_the_group_gets_it_too():
    with job(signal.SIGTERM, "leave") as (process, _):
        os.killpg(process.pid, signal.SIGTERM)
        assert process.stdout.read() == b"1\n"


def test_sigkill_to_the_group_ends_everything():
    with job(signal.SIGTERM) as (process, children):
        os.killpg(process.pid, signal.SIGKILL)
        wait_for(lambda: all(status_of(pid)[:1] in ([], ["Z"]) for pid in children))
        assert process.wait() == -signal.SIGKILL


def test_pdb_ctrl_z_and_ctrl_c_in_a_shell(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(f"import pdb\npdb.Pdb(nosigint=True).set_trace()\n{COUNTS_SIGNALS}print('signals:', len(got))")
    pid, terminal = pty.fork()
    if not pid:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        os.execvp("bash", ["bash", "--norc", "-i"])

    def type_in(keys, answer):
        os.write(terminal, keys.encode())
        seen = b""
        while answer.encode() not in seen:
            assert select.select([terminal], [], [], 30)[0], seen
            seen += os.read(terminal, 4096)

    try:
        type_in(f"{' '.join(RLGUARD)} run -- {sys.executable} {script} {int(signal.SIGINT)}\n", "(Pdb)")
        type_in("p 6 * 7000\n", "42000")
        type_in("\x1a", "Stopped")
        type_in("fg\n", "train.py")
        type_in("c\n", "ready")
        type_in("\x03", "signals: 1")
    finally:
        os.kill(pid, signal.SIGHUP)
        os.waitpid(pid, 0)
        os.close(terminal)
