"""How a job has ended, in real processes and in the records of many ranks."""

import json
import os
import signal
import subprocess
import sys
import textwrap
import time
from datetime import datetime, timezone
from pathlib import Path

import pytest

import rlguard
from rlguard.cli import _records, _summary
from rlguard.output import snapshot
from tests import clocked
from tests.test_cli import cli

LOOP = """
import os, signal, sys, time, rlguard

def score(step):
    if step == 7:
        {fault}

def train():
    with rlguard.Run() as run:
        run.emit(rlguard.Setup(steps=20))
        for step in range(1, 21):
            with run.phase("scoring"):
                score(step)
            run.emit(rlguard.Step(step=step, gradient_norm=1.0))

{main}
"""
KILL = "os.kill(os.getpid(), signal.SIGKILL)"
IN_STEP_7 = "in step 7 of 20, while scoring"


@pytest.fixture
def script(tmp_path):
    def write(fault="pass", main="train()"):
        (tmp_path / "train.py").write_text(LOOP.format(fault=fault, main=textwrap.dedent(main)))
        return [sys.executable, str(tmp_path / "train.py")]

    return write


def merged(folder):
    return _records.merge(_records.files_in(folder))


def ending(folder):
    return _summary.as_json(merged(folder))["ending"]


def alone(command, logs):
    subprocess.run(command, env=os.environ | {"RLGUARD": "1", "RLGUARD_LOG_DIR": str(logs)}, capture_output=True)
    return ending(logs)


@pytest.mark.parametrize(
    ("fault", "main", "kind", "text"),
    [
        ("pass", "train()", "finished", "finished after step 20 of 20"),
        ("{}['Zanzibar']", "train()", "crashed", f"crashed {IN_STEP_7}: KeyError at train.py:6 in score"),
        ("{}['Zanzibar']", "try: train()\nexcept KeyError: pass", "crashed", f"crashed {IN_STEP_7}: KeyError"),
        (KILL, "train()", "killed", f"was killed by SIGKILL {IN_STEP_7}"),
        ("os.abort()", "train()", "killed", f"was killed by SIGABRT {IN_STEP_7}"),
        ("raise KeyboardInterrupt", "train()", "killed", f"was killed by SIGINT {IN_STEP_7}"),
        ("os._exit(0)", "train()", "vanished", f"ended without notice {IN_STEP_7}"),
        ("sys.exit(0)", "train()", "crashed", f"exited early {IN_STEP_7}: SystemExit at train.py:6"),
        ("raise rlguard.GuardError('rlguard[no-signal]')", "train()", "stopped", "was stopped by the rule no-signal"),
        ("pass", "train()\n{}['Zanzibar']", "crashed", "crashed after step 20 of 20: KeyError at train.py:17"),
        ("pass", "train()\nsys.exit(3)", "crashed", "failed with the exit code 3 after step 20 of 20"),
        ("pass", f"train()\n{KILL}", "killed", "was killed by SIGKILL after step 20 of 20"),
        ("pass", "{}['Zanzibar']", "crashed", "crashed: KeyError at train.py:16 in <module>"),
    ],
)
def test_the_summary_and_the_report_open_with_the_ending(script, tmp_path, fault, main, kind, text):
    logs = tmp_path / "logs"
    done = cli("run", "--log-dir", logs, "--fail-on", "any", "--", *script(fault, main))
    summary = done.stderr[done.stderr.index("rlguard: the job") :]
    later = cli("report", logs, "--fail-on", "any")
    assert summary.startswith(f"rlguard: the job {text}") and later.stdout.startswith(summary.splitlines()[0]), summary
    found = _summary.as_json(merged(logs))
    assert (found["ending"]["kind"], found["verdict"]) == (kind, "clean" if kind == "finished" else "unfinished")
    assert bool(done.returncode) == later.returncode == (kind != "finished")
    assert found["ending"]["peak_memory"]["host"] > 5_000_000
    assert "Zanzibar" not in summary + later.stdout + "".join(path.read_text() for path in logs.iterdir())


def test_without_rlguard_run_nobody_sees_the_signal(script, tmp_path):
    found = alone(script(KILL), tmp_path / "logs")
    assert found["text"] == f"the job ended without notice {IN_STEP_7}; it was last seen at {found['last_seen']}"
    assert (found["signal"], found["step"]) == (None, 7)


@pytest.mark.parametrize(
    ("main", "kind"),
    [
        ("train()", "finished"),
        ("train()\n{}['Zanzibar']", "crashed"),
        ("train()\nimport subprocess\nsubprocess.run([sys.executable, '-c', '1 / 0'])", "finished"),
        (f"train()\n{KILL}", "vanished"),
        ("import multiprocessing\n(child := multiprocessing.Process(target=train)).start(), child.join()", "finished"),
        ("with rlguard.Run(): sys.exit()", "finished"),
        ("try:\n with rlguard.Run(): 1 / 0\nexcept ZeroDivisionError: train()", "finished"),
        ("with rlguard.Run():\n try:\n  with rlguard.Run(): 1 / 0\n except ZeroDivisionError: pass", "finished"),
        ("with rlguard.Run():\n train()\n 1 / 0", "crashed"),
        ("with rlguard.Run():\n if not os.fork(): sys.exit(1)\n os.wait()", "finished"),
    ],
)
def test_which_of_a_programs_runs_decides(script, tmp_path, main, kind):
    assert alone(script(main=main), tmp_path / "logs")["kind"] == kind


def test_a_stop_before_any_training_that_the_program_turns_into_an_exit(script, tmp_path):
    main = """
        from rlguard.core import channel, run
        from rlguard.events import Resume
        try: run.Run(channel.Channel()).emit(Resume(name="last", torn=["weights"]), "here")
        except rlguard.GuardError: sys.exit(1)
    """
    assert alone(script(main=main), tmp_path / "logs")["text"] == "the job was stopped by the rule bad-resume"


def test_a_shell_in_between(script, tmp_path):
    done = cli("run", "--", "sh", "-c", " ".join(script(KILL)) + "; exit $?")
    assert f"was killed by SIGKILL {IN_STEP_7}" in done.stderr and done.returncode == 137


def test_a_job_that_is_queued_again_in_the_same_folder(script, tmp_path):
    for fault in (KILL, "pass"):
        cli("run", "--log-dir", tmp_path / "logs", "--", *script(fault))
    job = merged(tmp_path / "logs")
    assert job.verdict == "clean" and "before that, 1 run in this record did not finish" in _summary.as_text(job, False)


def test_a_live_job_shows_where_it_is(script, tmp_path):
    variables = os.environ | {"RLGUARD": "1", "RLGUARD_LOG_DIR": str(tmp_path / "logs"), "RLGUARD_STALL_AFTER": "4s"}
    with subprocess.Popen(script("print(flush=True), time.sleep(60)"), env=variables, stdout=subprocess.PIPE) as child:
        try:
            child.stdout.readline()
            deadline = time.monotonic() + 20
            while not ending(tmp_path / "logs")["ranks"][0]["waits_at"] and time.monotonic() < deadline:
                time.sleep(0.1)
            text = _summary.as_text(merged(tmp_path / "logs"), messages=False)
        finally:
            child.send_signal(signal.SIGKILL)
    assert text.startswith(f"rlguard: the job is still running, {IN_STEP_7}\n") and "at train.py:6 in score" in text


def test_only_the_curves_grow_with_the_steps(tmp_path):
    def size(steps):
        rlguard.install(log_dir=tmp_path / str(steps))
        with rlguard.Run() as run:
            for step in range(1, steps + 1):
                with run.phase("scoring"):
                    run.emit(rlguard.Step(step=step, gradient_norm=1.0))
            lines = [line for path in (tmp_path / str(steps)).iterdir() for line in path.read_text().splitlines()]
            during = sum(len(line) for line in lines if '"event": "curves"' not in line)
        rlguard.uninstall()
        assert not list((tmp_path / str(steps)).glob(f"*{snapshot.SUFFIX}"))
        return during

    assert size(5000) < size(10) + 100


@pytest.mark.parametrize("name", ["format-1", "format-1-by-0.2.0"])
def test_older_records_have_no_ending(name):
    assert ending(Path(__file__).parent / "records" / name) is None


LOST_PEER = {"outcome": "crashed", "exception": "DistBackendError", "is_secondary": True, "failed": 1e9 + 60}
BUG = {"outcome": "crashed", "exception": "KeyError", "place": "train.py:3 in f", "failed": 1e9 + 70}


@pytest.mark.parametrize(
    ("of_rank_637", "of_the_others", "kind", "rank"),
    [
        (BUG, LOST_PEER, "crashed", 637),
        (BUG, {}, "crashed", 637),  # the launcher has killed them
        ({}, LOST_PEER, "vanished", 637),
        ({"is_awaited": True}, {}, "vanished", 637),  # NCCL has aborted those that waited
        (BUG | {"failed": 1e9 + 69}, BUG, "crashed", 637),
        ({}, {"outcome": "finished"}, "vanished", 637),
        ({}, {}, "vanished", None),
    ],
)
def test_the_first_of_a_thousand_ranks_to_fail(tmp_path, of_rank_637, of_the_others, kind, rank):
    clocked.write_ranks(tmp_path, 1000, lambda each: of_rank_637 if each == 637 else of_the_others)
    job = merged(tmp_path)
    found, text = _summary.as_json(job)["ending"], _summary.as_text(job, messages=False)
    assert (found["kind"], found["rank"], found["step"], job.verdict) == (kind, rank, 7, "unfinished")
    assert ("rank 637 on node79" if rank else "nothing shows which was first") in text and len(text) < 1000


def test_a_checkpoint_is_complete_once_every_rank_has_saved(tmp_path):
    newer = {"checkpoint": "/saves/checkpoint-6", "checkpoint_step": 6}
    clocked.write_ranks(tmp_path, 4, lambda rank: newer if rank else {})
    assert ending(tmp_path)["checkpoint"] == "/saves/checkpoint-4"


def test_live_ranks_on_other_machines_are_grouped_by_place(tmp_path):
    now = {"seen": time.time(), "moved": time.time() - 100}
    clocked.write_ranks(tmp_path, 1000, lambda rank: now | ({"step": 6, "phase": "saving"} if rank == 9 else {}))
    lines = _summary.as_text(merged(tmp_path), messages=False).splitlines()
    assert lines[0] == "rlguard: the job is still running, in step 6 of 20, while saving"
    assert lines[1].startswith("  rank 9: in step 6 of 20, while saving; last moved 1 min")
    assert lines[2].startswith("  ranks 0, 1, 2 and 996 more: in step 7 of 20, while updating")


def test_a_restart_with_fewer_ranks(tmp_path):
    clocked.write_ranks(tmp_path, 4)
    later = {"began": 2e9, "seen": 2e9 + 9, "outcome": "finished", "step": 20}
    clocked.write_ranks(tmp_path, 2, lambda rank: later | {"id": f"again{rank}", "pid": 50 + rank})
    assert (ending(tmp_path)["kind"], ending(tmp_path)["earlier_failures"]) == ("finished", 1)


@pytest.mark.parametrize("fields", [{"step": "7"}, {"seen": float("nan")}, {"phase": ["a"]}, {"began": 1e400}])
def test_a_line_with_a_wrong_type_is_torn(tmp_path, fields):
    clocked.write_ranks(tmp_path, 1, lambda _: fields)
    (tmp_path / "rlguard-a.position").write_bytes(b"\0" * 9000)
    done = cli("report", tmp_path, "--json")
    assert done.returncode == 0 and len(json.loads(done.stdout)["skipped"]) == 2, done.stderr


def test_a_phase_cannot_drive_the_terminal(tmp_path):
    clocked.write_ranks(tmp_path, 1, lambda _: {"phase": "\x1b[2J", "checkpoint": "\x1b[2J"})
    assert "\x1b" not in cli("report", tmp_path).stdout


@pytest.mark.parametrize(("fault", "rank", "exception"), [("1 / 0", 1, "ZeroDivisionError"), (KILL, None, "DistError")])
def test_a_rank_that_fails_before_its_run_has_begun(script, tmp_path, fault, rank, exception):
    main = f"class DistError(RuntimeError): pass\nif os.environ['RANK'] == '1': {fault}\ntrain()"
    command = " ".join(script("raise DistError", main))
    cli("run", "--log-dir", tmp_path / "logs", "--", "sh", "-c", f"RANK=1 {command}; RANK=0 {command}")
    assert (ending(tmp_path / "logs")["rank"], ending(tmp_path / "logs")["exception"]) == (rank, exception)


SAVE_FAILS = {"outcome": "crashed", "exception": "OSError", "place": "train.py:9 in save"}
STOP = {"outcome": "stopped", "rule": "zero-steps"}
LOST_ACTOR = {"outcome": "crashed", "exception": "ActorDiedError", "is_secondary": True}


@pytest.mark.parametrize(
    ("of_the_run", "of_the_driver", "job", "start", "text"),
    [
        ({"outcome": "finished", "phase": ""}, SAVE_FAILS, "01", 0, "crashed after step 7 of 20: OSError"),
        ({"outcome": "finished", "phase": ""}, STOP, "01", 0, "stopped by the rule zero-steps after step 7"),
        ({"outcome": "finished", "phase": ""}, LOST_ACTOR, "01", 0, "crashed after step 7 of 20: ActorDiedError"),
        ({}, STOP, "01", 0, "stopped by the rule zero-steps in step 7"),
        (LOST_PEER, STOP, "01", 0, "stopped by the rule zero-steps in step 7"),
        ({}, LOST_ACTOR, "01", 0, "ended without notice in step 7"),
        (BUG, SAVE_FAILS, "01", 0, "KeyError"),
        ({"outcome": "finished"}, {}, "01", 0, "finished"),
        ({"outcome": "finished"}, SAVE_FAILS, "02", 0, "finished"),  # a reward server on the same cluster
        ({"outcome": "finished"}, SAVE_FAILS, "01", 70, "finished"),  # a later evaluation, on a new cluster
    ],
)
def test_a_ray_job_ends_with_its_driver(tmp_path, of_the_run, of_the_driver, job, start, text):
    def line(event, seconds, **fields):
        moment = datetime.fromtimestamp(1e9 + seconds, timezone.utc).isoformat()
        whose = {"format": 1, "time": moment, "host": "head", "pid": 1, "rank": None}
        return json.dumps(whose | {"event": event} | fields) + "\n"

    clocked.write_ranks(tmp_path, 1, lambda _: of_the_run | {"job": "01"})
    lines = [line("start", start, rlguard="0.3.0", process=""), line("driver", start, job=job)]
    (tmp_path / "rlguard-head-1-a.jsonl").write_text("".join([*lines, line("exit", 80, **of_the_driver)]))
    assert text in ending(tmp_path)["text"]
