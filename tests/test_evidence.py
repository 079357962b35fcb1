import errno
import json
import math
import os
import stat
from pathlib import Path

import pytest

import rlguard
from rlguard.cli import main
from rlguard.core.channel import Channel
from rlguard.core.run import Run
from rlguard.output import evidence
from tests import toy


class Letters:
    def __len__(self):
        return 0x110000

    def decode(self, ids, **_):
        return "".join(map(chr, ids))


def score(*texts, rewards=None):
    """Every row is at fault."""
    rlguard.rule("acme/all", on=rlguard.Rollouts)(lambda each: rlguard.Fault("all", rows=range(len(each.rewards))))
    event = rlguard.Rollouts(
        step=3,
        rewards=rewards or [float(row) for row in range(len(texts))],
        groups=[0] * len(texts),
        ids=[[each if isinstance(each, int) else ord(each) for each in text] for text in texts],
        prompt_ids=[[ord("?")]] * len(texts),
        source_rows=[7] * len(texts),
        tokenizer=Letters(),
    )
    Run(Channel()).emit(event, "a test")


def strictly(line):
    return json.loads(line, parse_constant=pytest.fail)


def saved(folder):
    (path,) = (folder / "evidence").iterdir()
    return path, [strictly(line) for line in path.read_bytes().split(b"\n")[:-1]]


def test_the_rows_are_saved_for_their_owner_and_the_report_points_to_them(tmp_path, capsys):
    rlguard.install(log_dir=tmp_path, evidence=True)
    score("SECRET\n\x1b[2J", "門\ud800", [ord("a"), 0x110005], rewards=[0.5, math.nan, -math.inf])
    rlguard.uninstall()
    path, rows = saved(tmp_path)
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert [(row["text"], row["reward"], row["non_finite_reward"]) for row in rows] == [
        ("SECRET\n\x1b[2J", 0.5, None),
        ("門?", None, "nan"),
        ("a<1114117>", None, "-inf"),
    ]
    assert {(row["rule"], row["step"], row["source_row"], row["prompt"]) for row in rows} == {("acme/all", 3, 7, "?")}
    assert [each for each in tmp_path.rglob("*.jsonl") if "SECRET" in each.read_text()] == [path]
    assert main(["report", str(tmp_path)]) == 0
    printed = capsys.readouterr().out
    assert f"evidence: {path} (3 rows)" in printed and "skipped" not in printed


def test_with_it_off_no_text_is_written(tmp_path, monkeypatch):
    monkeypatch.setenv("RLGUARD_EVIDENCE", "True")
    rlguard.install(log_dir=tmp_path, evidence=False)
    score("SECRET", "SECRET")
    (record,) = tmp_path.iterdir()
    assert "acme/all" in record.read_text() and "SECRET" not in record.read_text()


def test_each_rule_has_a_cap_and_a_long_text_keeps_its_ends(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(evidence, "LIMIT", 300_000)
    rlguard.install(log_dir=tmp_path, evidence="yes")
    for _ in range(12):
        score(*["start" + "-" * 20_000 + "end"] * 2)
    rlguard.uninstall()
    path, rows = saved(tmp_path)
    assert 280_000 < path.stat().st_size <= 300_000
    assert (
        rows[0]["text"].startswith("start") and rows[0]["text"].endswith("end") and "4008 characters" in rows[0]["text"]
    )
    main(["report", str(tmp_path), "--json"])
    assert json.loads(capsys.readouterr().out)["rules"][0]["evidence"] == [
        {"file": str(path), "rows": len(rows), "full": True}
    ]


def test_a_full_disk_costs_one_warning_and_tears_no_line(tmp_path):
    """Past this limit on a file's size, the record's writes fail too."""
    script = """
        import resource, rlguard
        from tests.test_evidence import score
        rlguard.install(rules="no-signal=off")
        resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))
        for _ in range(300):
            score("a" * 1000, "b" * 1000)
        print(rlguard.findings()[0].count)
    """
    done = toy.python(script, cwd=toy.ROOT, RLGUARD_LOG_DIR=tmp_path, RLGUARD_EVIDENCE=1)
    assert done.stdout == "300\n" and done.stderr.count("rlguard: ") == 1, done.stderr
    assert f"cannot save evidence in {tmp_path} ({os.strerror(errno.EFBIG)})" in done.stderr
    assert len(saved(tmp_path)[1]) == 4


def test_a_folder_that_takes_nothing_costs_one_warning(caplog):
    rlguard.install(log_dir=Path(os.devnull, "logs"), evidence=True)
    score("a", "b")
    assert [each for each in caplog.messages if each.startswith("rlguard: ")] == caplog.messages[:1]
    assert "evidence will be missing" in caplog.messages[0]


def test_a_bug_in_saving_keeps_the_stop_and_the_guard(tmp_path, caplog, contained, monkeypatch):
    monkeypatch.setattr(Letters, "decode", None)
    rlguard.install(log_dir=tmp_path, evidence=True, rules="acme/all=raise")
    for _ in range(2):
        with pytest.raises(rlguard.GuardError):
            score("a", "b")
    assert caplog.text.count("no more evidence is saved for acme/all") == 1 and type(contained.pop()) is TypeError


def test_without_a_log_folder_it_says_so(caplog, capfd, monkeypatch):
    rlguard.install(evidence=True)
    assert len(caplog.messages) == 1 and "no log folder" in caplog.text
    assert main(["run", "--", "sh", "-c", "echo [$RLGUARD_EVIDENCE]"]) == 0
    printed = capfd.readouterr()
    assert printed.out == "[]\n" and "no evidence is saved" in printed.err
