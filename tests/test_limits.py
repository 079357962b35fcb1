"""`max_loss` and `--fail-on`."""

import sys

import pytest

import rlguard
from rlguard.core import policy
from rlguard.core.channel import Channel
from rlguard.core.run import Run
from rlguard.events import TrainingSet
from rlguard.rules.data import dropped_rows, identical_pair, malformed_row
from rlguard.rules.tokens import no_loss_tokens
from tests import toy
from tests.test_cli import cli

TOO_LONG = dropped_rows.too_long("the prompt", "max_length", 8)


def start(*faults, size=100):
    scene = policy.Scene("a test", Run(Channel()))
    for fault in faults:
        policy.judge(fault, scene)
    for _ in range(2):
        scene.run.census.has_seen_the_rows = True
        scene.run.emit(TrainingSet(rows=scene.run.census.count(size)), "a test")


def dropped(count, where=""):
    return dropped_rows.check({TOO_LONG: list(range(count))}, 100, where)


def identical(*rows):
    return identical_pair.check(dict.fromkeys(rows, identical_pair.DUPLICATE), 98, drop=list)


def idle(*rows):
    return no_loss_tokens.check(rows, 100, cause="", fix="")


def test_the_rules_count_together_and_the_one_that_lost_most_raises():
    rlguard.install(max_loss="5%")
    start(dropped(2), identical(10, 11, 12))
    with pytest.raises(rlguard.GuardError) as stop:
        start(dropped(2), identical(10, 11, 12, 13))
    assert stop.value.rule == "identical-pair"
    assert "6 of 100 training rows are lost, which is more than max_loss=5%" in str(stop.value)
    assert "4 under identical-pair, 2 under dropped-rows" in str(stop.value) and "max_loss to 6%" in str(stop.value)


def test_what_is_not_lost_from_the_training_set_does_not_count():
    rlguard.install(max_loss="2%", rules="malformed-row=warn")
    start(dropped(50, "eval set"))
    start(idle(1, 2), malformed_row.found("text", [1, 2], malformed_row.NULL, 100))
    start(identical(1, 2, 3), identical_pair.needed_after_all(3, "your own loss", list, teaches=True))
    rlguard.install(rules="dropped-rows=off")
    start(dropped(50))
    assert "raise" not in {each.action for each in rlguard.findings()}


def test_warn_mode_only_says_so(monkeypatch):
    monkeypatch.setenv("RLGUARD_MAX_LOSS", " 0.5 % ")
    rlguard.install("warn")
    start(dropped(1))
    assert [(each.action, each.count) for each in rlguard.findings() if "max_loss" in each.message] == [("warn", 1)]


def test_a_stream_cannot_be_counted(caplog):
    rlguard.install(max_loss="0%")
    start(size=None)
    assert len(caplog.messages) == 1 and "max_loss is not applied" in caplog.text


@pytest.mark.parametrize("bad", [0.05, "5", "101%", "-1%", "some", "nan%"])
def test_a_share_needs_its_sign(bad):
    with pytest.raises(ValueError, match="such as 5%"):
        rlguard.install(max_loss=bad)


@pytest.fixture
def job(toyrl, tmp_path):
    """Gives the exit codes of `run` and of `report`, and what the first printed."""

    def run(rows, *flags, code=0):
        script = f"{toy.REGISTER}; from toyrl.core import total; total({rows!r}); exit({code})"
        logs = tmp_path / f"logs-{len(list(tmp_path.iterdir()))}"
        done = cli(
            "run", "--log-dir", logs, *flags, "--", sys.executable, "-c", script, PYTHONPATH=f"{toyrl}:{toy.ROOT}"
        )
        return done.returncode, cli("report", logs, "--json", *flags).returncode, done.stderr

    return run


WARNED, ROUTINE = [13], (1, 2)


@pytest.mark.parametrize(
    ("rows", "names", "code"),
    [
        ([1], "any", 0),
        (WARNED, "ANY", 1),
        (WARNED, "identical-pair, Dropped-Rows,", 1),
        (WARNED, "identical-pair", 0),
        (ROUTINE, "any", 0),
        (ROUTINE, "any,ragged-column", 1),
    ],
)
def test_fail_on(job, rows, names, code):
    *codes, printed = job(rows, "--fail-on", names)
    assert codes == [code, code] and ("as --fail-on asks" in printed) == bool(code)


def test_a_commands_own_failure_keeps_its_code(job):
    assert job(WARNED, "--fail-on=any", code=7)[:2] == (7, 1)


def test_a_name_with_a_slash_is_accepted_and_said_to_be_unchecked(job):
    code, _, printed = job([1], "--fail-on=acme/typo")
    assert code == 0 and "acme/typo, which this job never checked" in printed
    rlguard.install(rules={"acme/later": "raise"})


@pytest.mark.parametrize("names", ["droped-rows", "", ","])
def test_an_unknown_name_is_a_usage_error_before_anything_runs(names, tmp_path):
    for done in (cli("run", "--fail-on", names, "--", "echo", "ran"), cli("report", tmp_path, "--fail-on", names)):
        assert (done.returncode, done.stdout) == (2, "") and "unknown rule" in done.stderr
