import json
import os
import signal

import pytest

import rlguard
from rlguard.cli import _records
from tests import toy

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
    assert written[-1]["message"] == rlguard.findings()[0].message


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
    from rlguard.rules import empty_batch
    from rlguard.runtime import ledger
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
