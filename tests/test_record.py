import json
import os
import shutil
import signal
import sys
import textwrap

import pytest

import rlguard
from rlguard.cli import _records
from rlguard.output import record_file
from tests import toy
from tests.test_cli import cli

PAD_EMPTY = """
    import rlguard, os
    from trl.trainer.utils import pad

    def fault():
        try:
            pad([])
        except ValueError:
            pass
"""


def events(folder):
    return [json.loads(line) for path in sorted(folder.glob("*.jsonl")) for line in path.read_text().splitlines()]


def merged_count(folder):
    job = _records.merge(_records.files_in(folder))
    assert job.skipped == []
    return sum(finding.count for finding in job.findings.values())


@pytest.fixture
def run(packages, tmp_path):
    root = packages(toy.STUB_TRL)
    return lambda code: toy.python(PAD_EMPTY + code, PYTHONPATH=root, RLGUARD=1, RLGUARD_LOG_DIR=tmp_path / "logs")


def test_no_folder_no_file(toyrl, tmp_path, monkeypatch):
    (tmp_path / "cwd").mkdir()
    monkeypatch.chdir(tmp_path / "cwd")
    rlguard.install()
    from toyrl.core import total

    total([13])
    assert os.listdir() == []


def test_what_is_written(toyrl, tmp_path, monkeypatch):
    monkeypatch.setenv("RANK", "3")
    rlguard.install(log_dir=tmp_path / "logs")
    from toyrl.core import total

    total([1, -1])
    written = events(tmp_path / "logs")
    assert {(each["format"], each["pid"], each["rank"]) for each in written} == {(1, os.getpid(), 3)}
    assert all(each["host"] and each["time"].endswith("+00:00") for each in written)
    assert written[0]["event"] == "start" and written[0]["mode"] == "fix"
    assert [(each["state"], each["calls"]) for each in written if each.get("target") == "toyrl.core:total"] == [
        ("active", 0),
        ("active", 1),
    ]
    assert [each["message"] for each in written if each["event"] == "finding"] == [rlguard.findings()[0].message]


def test_a_folder_that_is_set_later_hears_of_a_finding_that_repeats(toyrl, tmp_path):
    rlguard.install()
    from toyrl.core import total

    for _ in range(100):
        total([13])
    rlguard.install(log_dir=tmp_path)
    total([13])
    assert merged_count(tmp_path) == 101


def test_a_million_repeats_keep_the_file_small_and_survive_kill_9(run, tmp_path):
    done = run("""
    from rlguard.rules.data import empty_batch
    from rlguard.output import ledger
    same = empty_batch.found("here")
    for _ in range(1_000_000):
        ledger.enter(same, "place", "warn", False, lambda: ("message", {}))
    os.kill(os.getpid(), 9)
    """)
    assert done.returncode == -signal.SIGKILL
    assert 950_000 <= merged_count(tmp_path / "logs") <= 1_000_000
    assert sum(each["event"] == "count" for each in events(tmp_path / "logs")) < 300


def test_the_count_is_exact_after_a_normal_exit(run, tmp_path):
    run("    for _ in range(1234): fault()")
    assert merged_count(tmp_path / "logs") == 1234


def test_many_forks_and_threads_write_at_once_and_nothing_is_counted_twice(run, tmp_path):
    done = run("""
    import threading
    fault()
    for _ in range(16):
        if not os.fork():
            assert rlguard.findings() == []
            fault()
            threads = [threading.Thread(target=fault) for _ in range(4)]
            [thread.start() for thread in threads]
            [thread.join() for thread in threads]
            os._exit(0)
    assert not any(os.wait()[1] for _ in range(16))
    """)
    assert done.returncode == 0, done.stderr
    assert len(list((tmp_path / "logs").iterdir())) == 17
    assert merged_count(tmp_path / "logs") == 1 + 16 * 5


def test_an_unwritable_folder_costs_one_warning(toyrl, tmp_path, capsys):
    (tmp_path / "file").touch()
    rlguard.install(log_dir=tmp_path / "file" / "logs")
    from toyrl.core import total

    assert [total([5, -1]), total([13])] == [5, 13]
    assert capsys.readouterr().err.count("cannot write the record") == 1


def test_a_full_disk_costs_one_warning(run):
    done = run("""
    import resource
    resource.setrlimit(resource.RLIMIT_FSIZE, (1, 1))
    for _ in range(50): fault()
    print(rlguard.findings()[0].count)
    """)
    assert (done.returncode, done.stdout) == (0, "50\n")
    assert done.stderr.count("cannot write the record") == 1


def verdict_and_code(folder):
    done = cli("report", folder, "--json", "--fail-on", "any")
    return json.loads(done.stdout)["verdict"], done.returncode


@pytest.mark.parametrize("outage", ["a file in its place", "away", "deleted"])
@pytest.mark.parametrize(("batch", "expected"), [([13], ("findings", 1)), ([1], ("clean", 0))])
def test_a_folder_that_is_gone_for_a_while_loses_nothing(toyrl, tmp_path, outage, batch, expected):
    logs, away = tmp_path / "logs", tmp_path / "away"
    rlguard.install(log_dir=logs)
    from toyrl.core import total

    total([1])
    logs.rename(away)
    if outage == "a file in its place":
        logs.touch()
    total(batch)
    if outage != "deleted":
        shutil.rmtree(logs) if logs.is_dir() else logs.unlink()
        away.rename(logs)
    total([1])
    rlguard.uninstall()
    assert verdict_and_code(logs) == expected
    assert _records.merge(_records.files_in(logs)).calls["toyrl.core:total"] == 3


FILLS_THE_DISK = """
    import resource, glob
    pad(iter([1]))
    size = os.path.getsize(*glob.glob(os.environ["RLGUARD_LOG_DIR"] + f"/*-{os.getpid()}-*"))
    resource.setrlimit(resource.RLIMIT_FSIZE, (size + 20, -1))
    fault()
"""


def test_a_disk_that_has_room_again(run, tmp_path):
    run(FILLS_THE_DISK + "    resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1))")
    assert merged_count(tmp_path / "logs") == 1 and len(os.listdir(tmp_path / "logs")) == 1


@pytest.mark.parametrize(
    "fault",
    [
        FILLS_THE_DISK,
        FILLS_THE_DISK + "    os._exit(0)",
        """
    pad(iter([1]))
    logs = os.environ["RLGUARD_LOG_DIR"]
    os.rename(logs, logs + ".away"), open(logs, "w").close(), fault()
    os.remove(logs), os.rename(logs + ".away", logs), os._exit(0)
    """,
    ],
    ids=["a full disk", "killed on a full disk", "the folder is back too late"],
)
def test_a_record_with_a_gap_is_not_clean_and_fails_the_gate(packages, tmp_path, fault):
    code = textwrap.dedent(PAD_EMPTY + fault)
    flags = ["--log-dir", tmp_path / "logs", "--fail-on", "any"]
    done = cli("run", *flags, "--", sys.executable, "-c", code, PYTHONPATH=packages(toy.STUB_TRL))
    assert done.returncode == 2 and "the record has a gap" in done.stderr and "clean" not in done.stderr, done.stderr
    assert verdict_and_code(tmp_path / "logs") == ("partly-guarded", 2)
    assert cli("report", tmp_path / "logs").returncode == 0


def test_more_lines_than_can_wait_leave_a_gap(toyrl, tmp_path, monkeypatch):
    monkeypatch.setattr(record_file, "KEPT_LINES", 3)
    (tmp_path / "logs").touch()
    rlguard.install(log_dir=tmp_path / "logs")
    from toyrl.core import total

    (tmp_path / "logs").unlink()
    total([1])
    rlguard.uninstall()
    assert verdict_and_code(tmp_path / "logs") == ("partly-guarded", 2)


def test_a_torn_line_is_a_gap(run, tmp_path):
    run("    pad(iter([1]))")
    (path,) = (tmp_path / "logs").iterdir()
    path.write_bytes(path.read_bytes() + b'{"format": 1, "event": "fin')
    assert verdict_and_code(tmp_path / "logs") == ("partly-guarded", 2)
    path.write_bytes(path.read_bytes().replace(rlguard.__version__.encode(), b"0.2.0"))
    assert verdict_and_code(tmp_path / "logs") == ("clean", 0)


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_the_workers_of_all_epochs_share_one_file(packages, tmp_path, method):
    code = f"""
    if __name__ == "__main__":
        import multiprocessing
        for epoch in range(3):
            workers = [multiprocessing.get_context("{method}").Process(target=fault) for _ in range(2)]
            [worker.start() for worker in workers]
            [worker.join() for worker in workers]
    """
    (script := tmp_path / "train.py").write_text(textwrap.dedent(PAD_EMPTY + code))
    cli("run", "--log-dir", tmp_path / "logs", "--", sys.executable, script, PYTHONPATH=packages(toy.STUB_TRL))
    assert merged_count(tmp_path / "logs") == 6
    assert len(list(tmp_path.glob("logs/*"))) <= 5  # `rlguard run` has one, and multiprocessing has helpers
