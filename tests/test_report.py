import json
import shutil
from pathlib import Path

import pytest

import rlguard
from rlguard.cli import main
from rlguard.events import Dataset, Reason
from rlguard.patch import registry

FORMAT_1 = Path(__file__).parent / "records" / "format-1"


def report(capsys, folder, *flags):
    capsys.readouterr()
    code = main(["report", str(folder), *flags])
    out, err = capsys.readouterr()
    return code, json.loads(out) if "--json" in flags and not code else out + err


@pytest.fixture
def logs(toyrl, tmp_path):
    """Runs the toy framework on some batches, and returns the folder with its record."""

    def run(*batches):
        rlguard.install(log_dir=tmp_path / "logs")
        from toyrl.core import total

        for rows in batches:
            total(rows)
        rlguard.uninstall()
        return tmp_path / "logs"

    return run


def as_ranks(folder, count):
    (path,) = folder.iterdir()
    events = [json.loads(line) for line in path.read_text().splitlines()]
    path.unlink()
    for rank in range(count):
        (folder / f"{rank}.jsonl").write_text("".join(json.dumps(each | {"rank": rank}) + "\n" for each in events))


@pytest.mark.parametrize("ranks", [8, 1000])
def test_ranks_that_drop_the_same_rows_read_as_those_rows(logs, capsys, ranks):
    folder = logs([-1] * 102 + [1] * 198)
    as_ranks(folder, ranks)
    (rule,) = report(capsys, folder, "--json")[1]["rules"]
    assert (rule["rule"], rule["rows"], rule["count"], rule["ranks"]) == (
        "identical-pair",
        102,
        ranks,
        list(range(ranks)),
    )
    assert f"identical-pair (fix): 102 rows, seen {ranks} times, ranks 0-{ranks - 1}" in report(capsys, folder)[1]


def test_different_datasets_add_up(logs, capsys):
    (rule,) = report(capsys, logs([-1, -1, 1], [1, -1]), "--json")[1]["rules"]
    assert rule["rows"] == 3
    assert "2 of 3 pairs" in rule["first"]["message"]


@pytest.mark.parametrize(
    ("batches", "verdict", "words"),
    [([], "no-guard-ran", "no guard ever ran"), ([[1]], "clean", "guarded and clean"), ([(1,)], "clean", "routine")],
)
def test_verdicts(logs, capsys, batches, verdict, words):
    folder = logs(*batches)
    assert report(capsys, folder, "--json")[1]["verdict"] == verdict
    assert words in report(capsys, folder)[1]


def test_a_clean_verdict_names_the_parts_that_were_watched(logs, capsys, monkeypatch):
    monkeypatch.setenv("RLGUARD_RULES", "dropped-rows=off")
    folder = logs([1])
    assert "\n  watched: datasets\n" in report(capsys, folder)[1]
    assert report(capsys, folder, "--json")[1]["watched"] == {"datasets": ["identical-pair"]}


@pytest.mark.parametrize(("rules", "verdict"), [("dropped-rows=off", "partly-guarded"), ("", "findings")])
def test_a_trainer_that_ran_unwatched(logs, set_hooks, monkeypatch, capsys, rules, verdict):
    class Theirs:
        pass

    def check(call):
        call.run.coverage.cannot_watch(Theirs, "it is unknown", "rewards")
        call.emit(Dataset(dropped={Reason("a cause", "a fix"): [0]}))

    monkeypatch.setenv("RLGUARD_RULES", rules)
    set_hooks(registry.bindings_of("toyrl"), check)
    folder = logs([1], [1])
    assert capsys.readouterr().err.count("Theirs is only partly guarded: it is unknown") == 1
    job = report(capsys, folder, "--json")[1]
    assert (job["verdict"], list(job["unwatched_trainers"].values())) == (verdict, ["it is unknown"])
    assert "Theirs: it is unknown" in report(capsys, folder)[1]


def test_a_guard_that_failed_is_not_clean(logs, capsys, contained):
    class NoTruth(list):
        def __bool__(self):
            raise RuntimeError

    _, text = report(capsys, logs(NoTruth([1])))
    assert "some guards failed" in text and "not guarded: toyrl.core:total" in text
    contained.clear()


@pytest.mark.parametrize(
    "junk", [b'{"format": 1, "event": "fin', b"\xff\x00\xfe", b"[1]\n", b'{"format": 1, "event": "count"}\n']
)
def test_a_torn_line_is_skipped_and_said(logs, capsys, junk):
    folder = logs([13])
    (path,) = folder.iterdir()
    lines = len(path.read_bytes().splitlines())
    path.write_bytes(path.read_bytes() + junk)
    code, text = report(capsys, folder)
    assert code == 0 and "dropped-rows" in text and f"torn line {lines + 1}" in text


def test_a_record_saved_on_windows_among_other_files(logs, capsys):
    folder = logs([13])
    expected = report(capsys, folder, "--json")[1]
    (path,) = folder.iterdir()
    (folder / "node 2").mkdir()
    (folder / "node 2" / "A.JSONL").write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n\r\n"))
    path.unlink()
    (folder / "metrics.jsonl").write_text('{"loss": 1}\n')
    assert report(capsys, folder, "--json")[1] == expected | {"skipped": ["metrics.jsonl: not an rlguard record"]}


def test_a_record_cannot_drive_the_terminal(logs, capsys):
    folder = logs([13])
    (path,) = folder.iterdir()
    path.write_text(path.read_text().replace("a 13", "\\u001b[2J"))
    assert "\\x1b[2J" in report(capsys, folder)[1]


def test_folders_that_cannot_be_reported(tmp_path, capsys):
    assert report(capsys, tmp_path / "gone") == (2, f"rlguard report: {tmp_path / 'gone'} does not exist\n")
    code, text = report(capsys, tmp_path)
    assert code == 2 and "holds no records" in text
    (tmp_path / "a.jsonl").write_text('{"format": 2, "event": "start"}\n')
    code, text = report(capsys, tmp_path)
    assert code == 2 and "format 2" in text and "upgrade" in text


def test_format_1_still_opens_whole(tmp_path, capsys):
    """These files were written by 0.1.0. They never change."""
    shutil.copytree(FORMAT_1, tmp_path / "job")
    _, job = report(capsys, tmp_path / "job", "--json")
    assert (job["processes"], job["guarded_processes"], job["skipped"]) == (2, 2, [])
    assert (job["verdict"], job["failed_guards"], job["unwatched_trainers"]) == ("findings", {}, {})
    assert list(job["watched"]) == ["datasets", "batches"]
    assert [(rule["rule"], rule["rows"], rule["count"], rule["ranks"]) for rule in job["rules"]] == [
        ("identical-pair", 2, 2, [0, 1]),
        ("dropped-rows", 0, 60, [0, 1]),
    ]


def test_a_record_of_0_2_0_still_opens_whole(capsys):
    """These files were written by 0.2.0, and the values are those that it reported. They never change."""
    _, job = report(capsys, FORMAT_1.with_name("format-1-by-0.2.0"), "--json")
    assert (job["verdict"], job["processes"], job["guarded_processes"]) == ("findings", 2, 2)
    assert (job["skipped"], job["gaps"], job["failed_guards"]) == ([], [], {})
    assert [(rule["rule"], rule["rows"], rule["count"], rule["ranks"]) for rule in job["rules"]] == [
        ("identical-pair", 1, 2, [0, 1]),
        ("non-finite-step", 0, 2, [0, 1]),
        ("acme/late-step", 0, 2, [0, 1]),
    ]
    assert job["verified"] == ["weights finite; 1 of 4 steps skipped; weights moved"]
    assert (job["own_rules"], list(job["watched"])) == (["acme/late-step"], ["datasets", "batches", "steps"])
    assert list(job["unwatched_trainers"]) == ["trl.trainer.prm_trainer.PRMTrainer"]
    assert job["calls"]["trl.trainer.utils:pad"] == 48 and job["rules"][0]["evidence"][0]["rows"] == 1
