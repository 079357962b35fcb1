"""Closed pipes, full disks, and records that are huge or hostile."""

import json
import os
import subprocess
import sys
import tempfile
import tracemalloc
from unittest import mock

import pytest

from rlguard.cli import _job, main
from tests.test_cli import RLGUARD
from tests.test_report import FORMAT_1


def with_broken(stream, how, *arguments, **variables):
    """Gives the exit code, and what came on the other stream."""
    reader, writer = os.pipe()
    os.close(reader)
    other, number = ("stderr", 1) if stream == "stdout" else ("stdout", 2)
    with open(writer, "w") as pipe, open("/dev/full", "w") as full:
        done = subprocess.run(
            ["sh", "-c", 'exec "$@"' + f" {number}>&-" * (how == "closed"), "sh", *RLGUARD, *map(str, arguments)],
            **{stream: full if how == "full" else pipe, other: subprocess.PIPE},
            env=os.environ | variables,
            text=True,
        )
    return done.returncode, getattr(done, other)


@pytest.mark.parametrize("how", ["full", "pipe", "closed"])
def test_run_keeps_the_commands_code_without_a_stderr(how):
    for code in (0, 7):
        command = ["run", "--log-dir", "/dev/null/logs", "--", "sh", "-c", f"echo ran; exit {code}"]
        assert with_broken("stderr", how, *command, RLGUARD_RULES="nonsense") == (code, "ran\n")
    assert with_broken("stderr", how, "run", "--", "no-such-command") == (127, "")
    assert with_broken("stderr", how, "explain", "nonsense") == (2, "")


@pytest.mark.parametrize("arguments", [["explain"], ["doctor"], ["report", FORMAT_1], ["report", FORMAT_1, "--json"]])
def test_output_that_cannot_be_written_ends_in_no_traceback(arguments):
    assert with_broken("stdout", "pipe", *arguments) == (141, "")
    code, printed = with_broken("stdout", "full", *arguments)
    assert code == 2 and printed.count("\n") == 1 and "No space left" in printed
    assert "Traceback" not in with_broken("stdout", "closed", *arguments)[1]


def test_help_into_a_closed_pipe_is_quiet():
    assert with_broken("stdout", "pipe", "--help")[1] == ""


def test_fail_on_gives_its_verdict_through_a_closed_pipe():
    assert with_broken("stdout", "pipe", "report", FORMAT_1, "--fail-on=any")[0] == 1
    assert with_broken("stdout", "pipe", "report", FORMAT_1, "--fail-on=resampling")[0] == 0


def test_with_no_folder_to_write_in(capfd):
    with mock.patch.object(tempfile, "tempdir", "/dev/null/tmp"):
        assert main(["run", "--", "sh", "-c", "exit 7"]) == 7
        assert main(["run", "--fail-on=any", "--", "true"]) == 2
        assert main(["check", "--", sys.executable]) == 2
    assert [line.partition(":")[0] for line in capfd.readouterr().err.splitlines()] == ["rlguard"] * 2 + [
        "rlguard check"
    ]


def line(event, **fields):
    stamp = {"format": 1, "event": event, "time": "2026-01-01", "host": "h", "pid": 1, "rank": None}
    return json.dumps(stamp | fields) + "\n"


def finding(identity, text="m"):
    return line(
        "finding", id=identity, rule="tied-group", action="warn", routine=False, message=text, details={}, count=1
    )


def _many_files(folder, size):
    for number in range(size):
        (folder / f"{number}.jsonl").write_text(finding(number) + "{torn\n")


def _many_lines(folder, size):
    events = (finding(each) + line("verified", run=each, rule="r", text="ok", scope="") for each in range(size))
    (folder / "one.jsonl").write_text("".join(events) + "{torn\n" * size)


@pytest.mark.parametrize("write", [_many_files, _many_lines])
def test_reports_memory_does_not_grow_with_the_records(write, tmp_path, capsys):
    peaks = []
    for size in (2 * _job.MOST, 10 * _job.MOST):
        (folder := tmp_path / str(size)).mkdir()
        write(folder, size)
        tracemalloc.start()
        assert main(["report", str(folder)]) == 0
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        printed = capsys.readouterr().out
        assert f"seen {size} times" in printed and "merged by rule and action" in printed
    assert peaks[1] < 1.3 * peaks[0]


def test_no_text_of_a_record_reaches_the_terminal_as_a_control_code(tmp_path, capsys):
    bad = "\x1b]0;title\x07\x9b2J\r\u202e\ud800\x7f"
    events = [
        line(
            "finding", id=1, rule=bad, action=bad, routine=False, message=bad, details={}, count=1, host=bad, time=bad
        ),
        line("guard", id=bad, target=bad, rules=[f"a/{bad}"], state="failed", reason=bad, calls=1),
        line("unwatched", trainer=bad, reason=bad),
        line("verified", run=1, rule=bad, text=bad, scope=bad),
        line("evidence", rule=bad, file=bad, rows=1, full=False),
    ]
    (tmp_path / "\x1b[2J.jsonl").write_text("".join(events) + "{torn\n")
    for flags in ([], ["--json"]):
        assert main(["report", str(tmp_path), "--fail-on=any", *flags]) == 1
        printed = "".join(capsys.readouterr())
        assert printed.count("title") >= 12 and printed.replace("\n", "").isprintable()
