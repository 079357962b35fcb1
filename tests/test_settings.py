import os

import pytest

import rlguard
from rlguard.core import settings


def outcome(rows):
    from toyrl.core import total

    try:
        return total(rows)
    except rlguard.GuardError as error:
        return error.rule


@pytest.mark.parametrize(
    ("mode", "rules", "expected"),
    [
        (None, None, ["empty-batch", 5, 13, 3]),
        ("warn", None, [0, 4, 13, 3]),
        ("strict", None, ["empty-batch", "identical-pair", 13, 3]),
        ("strict", {"identical-pair": "fix"}, ["empty-batch", 5, 13, 3]),
        ("warn", "identical-pair=fix, dropped-rows=RAISE,", [0, 5, "dropped-rows", 3]),
        ("fix", {"empty-batch": "off", "identical-pair": "warn"}, [0, 4, 13, 3]),
        ("fix", {"empty-batch": "fix", "dropped-rows": "fix"}, ["empty-batch", 5, 13, 3]),
        ("off", None, [0, 4, 13, 3]),
    ],
)
def test_actions(toyrl, mode, rules, expected):
    rlguard.install(mode, rules)
    assert [outcome(rows) for rows in ([], [5, -1], [13], (1, 2))] == expected


@pytest.mark.parametrize(
    ("value", "mode"), [("1", "fix"), ("TRUE", "fix"), (" On ", "fix"), ("Strict", "strict"), ("", "fix")]
)
def test_mode_variable(monkeypatch, value, mode):
    monkeypatch.setenv("RLGUARD", value)
    rlguard.install()
    assert settings.active.mode == mode


@pytest.mark.parametrize("value", ["0", "false", "OFF"])
def test_the_variable_switches_off_even_an_explicit_install(toyrl, monkeypatch, value):
    monkeypatch.setenv("RLGUARD", value)
    rlguard.install("strict")
    assert outcome([]) == 0
    assert os.environ["RLGUARD"] == value
    assert {each.state for each in rlguard.status()} == {"skipped"}


def test_arguments_beat_variables_rule_by_rule(monkeypatch, tmp_path):
    monkeypatch.setenv("RLGUARD", "warn")
    monkeypatch.setenv("RLGUARD_RULES", "tied-group=fix,no-signal=off")
    monkeypatch.setenv("RLGUARD_LOG_DIR", str(tmp_path / "unused"))
    rlguard.install("strict", {"tied-group": "raise"}, tmp_path / "logs")
    assert [os.environ[name] for name in ("RLGUARD", "RLGUARD_RULES", "RLGUARD_LOG_DIR")] == [
        "strict",
        "no-signal=off,tied-group=raise",
        str(tmp_path / "logs"),
    ]


def test_a_second_call_changes_only_what_it_names():
    rlguard.install("strict", {"tied-group": "fix"})
    rlguard.install()
    assert settings.active.variables() == {"RLGUARD": "strict", "RLGUARD_RULES": "tied-group=fix"}
    rlguard.install(rules={})
    assert settings.active.variables() == {"RLGUARD": "strict"}
    assert "RLGUARD_RULES" not in os.environ


def test_uninstall_restores_the_variables_and_clears_the_findings(toyrl, monkeypatch):
    monkeypatch.setenv("RLGUARD", "warn")
    before = dict(os.environ)
    rlguard.install("fix", "tied-group=fix")
    rlguard.install("strict")
    outcome([13])
    rlguard.uninstall()
    assert dict(os.environ) == before
    assert rlguard.findings() == []


@pytest.mark.parametrize(
    ("arguments", "hint"),
    [
        ({"mode": "stritc"}, "'strict'"),
        ({"rules": {"identical_pairs": "warn"}}, "'identical-pair'"),
        ({"rules": "tied-group=fxi"}, "'fix'"),
        ({"rules": "tied-group"}, "off, warn, fix, raise"),
        ({"rules": ["tied-group"]}, "dict"),
    ],
)
def test_a_bad_argument_raises_with_the_nearest_name(arguments, hint):
    with pytest.raises(ValueError, match=hint):
        rlguard.install(**arguments)
    assert settings.active is None


@pytest.mark.parametrize(
    ("name", "value", "hint"), [("RLGUARD", "stritc", "strict"), ("RLGUARD_RULES", "tied=fix", "tied-group")]
)
def test_a_bad_variable_costs_one_line_and_means_warn(monkeypatch, capsys, name, value, hint):
    monkeypatch.setenv(name, value)
    rlguard.install()
    rlguard.install()
    (line,) = capsys.readouterr().err.splitlines()
    assert name in line and hint in line
    assert settings.active.mode == "warn"
