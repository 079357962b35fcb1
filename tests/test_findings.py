import contextlib
import logging
import logging.config
import pickle
import sys

import pytest

import rlguard
from rlguard.output import ledger, log


@pytest.fixture
def total(toyrl):
    rlguard.install()
    from toyrl.core import total

    return total


def test_a_healthy_call_is_quiet(total, capsys):
    assert total([1, 2], scale=2) == 6
    assert rlguard.findings() == []
    assert capsys.readouterr() == ("", "")


def test_the_message(total, capsys):
    total([-1, 1, -1, -1, -1, -1])
    assert capsys.readouterr().err == (
        "rlguard[identical-pair]: 5 of 6 pairs are the same on both sides after truncation\n"
        "  where:  toyrl (version unknown), total; rows 0, 2, 3 and 2 more\n"
        "  cause:  they do not differ within the 8 tokens that max_length keeps\n"
        "  action: dropped; 1 remain\n"
        "  fix:    raise max_length\n"
        "  more:   rlguard explain identical-pair\n"
    )
    (finding,) = rlguard.findings()
    assert (finding.rule, finding.action, finding.count) == ("identical-pair", "fix", 1)
    assert finding.details == {"affected": 5, "rows": [0, 2, 3, 4, 5], "dataset_size": 6}


def test_repeats_are_counted_and_another_dataset_is_no_repeat(total, capsys):
    for rows in ([-1, 1], [-1, 1], [1, -1], [13], [13, 2]):
        total(rows)
    assert [finding.count for finding in rlguard.findings()] == [2, 1, 2]
    assert capsys.readouterr().err.count("rlguard[") == 3


def test_findings_are_bounded_and_every_one_is_counted(total):
    for size in range(1, ledger.LIMIT + 100):
        total([-1] * size)
    assert len(rlguard.findings()) == ledger.LIMIT + 1
    assert sum(finding.count for finding in rlguard.findings()) == ledger.LIMIT + 99


@pytest.mark.parametrize("mode", ["fix", "warn", "strict"])
def test_a_routine_repair_is_counted_but_not_printed(total, capsys, mode):
    rlguard.install(mode)
    total((1, 2))
    assert [finding.rule for finding in rlguard.findings()] == ["ragged-column"]
    assert capsys.readouterr().err == ""


def test_guard_error_survives_pickle_and_being_rebuilt_from_its_text(total):
    with pytest.raises(ValueError) as caught:
        total([])
    for copy in (pickle.loads(pickle.dumps(caught.value)), rlguard.GuardError(f"In a worker:\n{caught.value}")):
        assert type(copy) is rlguard.GuardError
        assert copy.rule == "empty-batch"


@pytest.mark.parametrize(
    "root",
    [
        {"level": "ERROR"},
        {"level": "INFO", "handlers": ["stdout"]},
        {"level": "INFO", "handlers": ["stderr"]},
    ],
    ids=["hydra-disabled", "hydra-default", "basic-config"],
)
def test_a_finding_reaches_stderr_once_however_logging_is_set_up(total, capsys, monkeypatch, root):
    monkeypatch.setattr(logging.root, "handlers", [])
    monkeypatch.setattr(logging.root, "level", logging.WARNING)
    handlers = {name: {"class": "logging.StreamHandler", "stream": getattr(sys, name)} for name in ("stdout", "stderr")}
    logging.config.dictConfig({"version": 1, "handlers": handlers, "root": root})
    total([13])
    assert capsys.readouterr().err.count("rlguard[dropped-rows]") == 1


@pytest.mark.parametrize("names", [("both", "both"), ("out", "err")])
def test_a_root_logger_on_stdout_does_not_double_a_finding_in_one_file(total, monkeypatch, tmp_path, names):
    out, err = (tmp_path / name for name in names)
    with out.open("a") as stdout, err.open("a") as stderr, contextlib.redirect_stderr(stderr):
        monkeypatch.setattr(logging.root, "handlers", [logging.StreamHandler(stdout)])
        total([13])
        logging.root.handlers.clear()
    assert [file.read_text().count("rlguard[dropped-rows]") for file in (out, err)] == [1, 1]


def test_findings_go_to_the_rlguard_logger(total, caplog):
    total([13])
    assert [(record.name, record.levelname) for record in caplog.records] == [("rlguard", "WARNING")]


def test_control_characters_are_escaped():
    assert log.printable("r\u00f4le\x1b[2J\n") == "r\u00f4le\\x1b[2J\\n"


def test_a_frameworks_own_exception_keeps_its_type_and_gains_a_note_without_text(total):
    total([13])
    with pytest.raises(TypeError) as caught:
        total(["a secret", {"secret key": [1, 2]}], scale=None)
    assert caught.value.__notes__ == [
        "rlguard: this passed through total(rows=list[2: str[8], dict[1: list[2]]], scale=None)\n"
        "  earlier findings in this process: dropped-rows (1)"
    ]


def test_a_call_that_lacks_an_argument_is_the_callers_error(total):
    with pytest.raises(TypeError, match="rows"):
        total()
    assert total([3, -1]) == 3
