"""`max_loss` and `--fail-on`."""

import sys

import pytest

import rlguard
from rlguard.core import policy
from rlguard.core.channel import Channel
from rlguard.core.run import Run
from rlguard.events import BadColumn, Dataset, Reason, TrainingSet
from rlguard.rules.data import identical_pair
from rlguard.rules.repairs import Remedy
from tests import toy
from tests.test_cli import cli

TOO_LONG = Reason("the prompt is too long", "raise max_length")


def start(*seen, size=100, prepared=True):
    """Feed a run these events and faults, and then let it begin twice."""
    run = Run(Channel())
    for each in (*([dropped(0)] if prepared and size else []), *seen):
        if isinstance(each, Dataset):
            run.emit(each, "a test", {Remedy.DROP: lambda _: []})
        else:
            policy.judge(each, policy.Scene("a test", run))
    for _ in range(2):
        run.emit(TrainingSet(rows=run.census.count(size)), "a test")


def dropped(count, label=""):
    return Dataset(label=label, length=100, dropped={TOO_LONG: range(count)})


def identical(*rows):
    return Dataset(length=98, identical=dict.fromkeys(rows, identical_pair.DUPLICATE))


def idle(*rows):
    return Dataset(length=100, without_loss={TOO_LONG: rows})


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
    start(idle(1, 2), Dataset(length=100, bad_columns=[BadColumn("text", TOO_LONG, [1, 2])]))
    start(identical(1, 2, 3), identical_pair.needed_after_all(3, "your own loss", list, teaches=True))
    rlguard.install(rules="dropped-rows=off")
    start(dropped(50))
    assert "raise" not in {each.action for each in rlguard.findings()}


def test_warn_mode_only_says_so(monkeypatch):
    monkeypatch.setenv("RLGUARD_MAX_LOSS", " 0.5 % ")
    rlguard.install("warn")
    start(dropped(1))
    assert [(each.action, each.count) for each in rlguard.findings() if "max_loss" in each.message] == [("warn", 1)]


@pytest.mark.parametrize(("rows", "reason"), [({"size": None}, "a stream"), ({"prepared": False}, "has not seen how")])
def test_rows_that_were_not_counted_are_said_to_be(caplog, rows, reason):
    rlguard.install(max_loss="0%")
    start(**rows)
    assert len(caplog.messages) == 1 and "max_loss is not applied" in caplog.text and reason in caplog.text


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


def test_a_job_in_which_no_guard_ran_cannot_pass(tmp_path):
    done = cli("run", "--log-dir", tmp_path, "--fail-on=any", "--", sys.executable, "-c", "pass")
    assert done.returncode == cli("report", tmp_path, "--fail-on=any").returncode == 2
    assert "no guard ran, so --fail-on cannot be decided" in done.stderr
    assert cli("report", tmp_path).returncode == cli("run", "--", sys.executable, "-c", "pass").returncode == 0


def test_a_job_that_is_partly_guarded_passes():
    done = cli("run", "--fail-on=any", "--", sys.executable, "-c", "import rlguard\nwith rlguard.Run(): pass")
    assert done.returncode == 0 and "it was given no optimizer (not watched: steps)" in done.stderr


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
