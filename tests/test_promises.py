"""What the runtime enforces, whatever a guard or a rule does."""

import gc
import importlib
import math
import sys
import weakref

import pytest

import rlguard
from rlguard import rules
from rlguard.core import policy
from rlguard.core import run as runs
from rlguard.core.channel import Channel
from rlguard.events import Dataset, Rollouts
from rlguard.patch import registry
from rlguard.patch.guard import ATTEMPT, RUN
from rlguard.patch.host import Host
from rlguard.rules import catalogue
from rlguard.rules.data import identical_pair, ragged_column
from rlguard.rules.repairs import Remedy, Repair, set_attribute, set_item

TIED, SPOILED = [1.0, 1.0], [math.nan, 1.0, 0.0, 2.0]


@pytest.fixture
def core(toyrl):
    rlguard.install()
    return importlib.import_module("toyrl.core")


@pytest.fixture
def trainer(toyrl):
    """The toy framework's trainer class."""
    rlguard.install()
    return importlib.import_module("toyrl.loop").Trainer


@pytest.fixture
def set_check(toyrl, set_hooks):
    return lambda check: set_hooks(registry.bindings_of("toyrl"), check)


def set_host(**fields):
    for binding in registry.bindings_of("toyrl"):
        binding.unit.host = Host(**fields)


def actions():
    return [(finding.rule, finding.action) for finding in rlguard.findings()]


def test_a_check_cannot_apply_a_repair_that_no_fault_asked_for(core, set_check, contained):
    def check(call):
        yield Repair(lambda: call.with_arguments(rows=[0]), "")

    set_check(check)
    assert core.total([1, 2]) == 3
    assert isinstance(contained.pop(), TypeError)


@pytest.mark.parametrize("failing", ["plan", "last edit"])
def test_a_repair_applies_whole_or_not_at_all(core, set_check, contained, failing):
    class Theirs:
        old = 1

    theirs, table = Theirs(), {"old": 1}

    def check(call):
        def plan():
            edits = [*call.with_arguments(rows=[0]), set_attribute(theirs, "new", 2), set_item(table, "old", 2)]
            edits += [set_item(table, "new", 2), *call.with_result(-1)]
            return [*edits, 1 / 0 if failing == "plan" else set_item((), 0, 0)]

        yield ragged_column.clashing({"a": [(1,)]}, plan)

    set_check(check)
    assert core.total([1, 2]) == 3
    assert (vars(theirs), table) == ({}, {"old": 1})
    (finding,) = rlguard.findings()
    assert finding.action == "warn" and "the repair failed" in finding.message
    assert contained.pop()


def test_a_repair_that_was_reported_stays_when_its_guard_breaks_later(core, set_check, contained):
    def check(call):
        yield ragged_column.clashing({"a": [(1,)]}, lambda: call.with_arguments(rows=[7]))
        yield RUN
        raise RuntimeError

    set_check(check)
    assert (core.total([1, 2]), actions()) == (7, [("ragged-column", "fix")])
    assert contained.pop()


def test_a_repair_can_stand_in_for_the_original(core, set_check):
    def check(call):
        yield ragged_column.clashing({"a": [(1,)]}, lambda: call.with_result(call.rerun(rows=[7])))

    set_check(check)
    assert (core.total([1, 2]), core.RAN) == (7, [[7]])


def test_the_frameworks_error_in_a_repair_is_no_bug_of_ours(core, set_check):
    def check(call):
        yield ATTEMPT
        yield ragged_column.clashing({"a": [(1,)]}, lambda: call.with_result(call.rerun(rows=None)))

    set_check(check)
    with pytest.raises(TypeError, match="str"):
        core.total(["text"])
    assert actions() == [("ragged-column", "warn")]


def test_a_guard_whose_rules_are_all_off_does_not_run(trainer):
    def status():
        return next((each.state, each.calls) for each in rlguard.status() if each.target == "toyrl.loop:Trainer.step")

    rules = ("non-finite-reward", "tied-group", "no-signal", "dead-reward", "collapse", "reward-conflict")
    rlguard.install(rules=dict.fromkeys(rules, "off"))
    trainer().step(TIED)
    assert status() == ("skipped", 0)
    rlguard.install(rules="non-finite-reward=off,tied-group=off")
    assert math.isnan(trainer().step(SPOILED)[0])
    assert status() == ("active", 1)


def test_two_runs_share_no_streak(trainer):
    first, second = trainer(), trainer()
    for _ in range(9):
        first.step(TIED), second.step(TIED)
    assert actions() == []
    second.step(TIED)
    assert actions() == [("no-signal", "warn")]


def test_each_run_hears_of_its_own_fault_once(trainer, capsys):
    for each in (trainer(), trainer()):
        assert each.step(SPOILED) == each.step(SPOILED) == [0, 0, -2, 2]
    assert capsys.readouterr().err.count("rlguard[non-finite-reward]") == 2
    assert [finding.count for finding in rlguard.findings()] == [4]


def test_a_runs_state_goes_with_its_trainer(trainer):
    each = trainer()
    each.step(SPOILED)
    state = weakref.ref(runs.of(each, Channel()))
    assert vars(each) == {"steps": 1}
    del each
    gc.collect()
    assert state() is None


def test_a_finding_in_a_batch_gives_the_step_and_the_datasets_rows(trainer):
    each = trainer()
    each.step(TIED), each.step([0.0, 1.0, 2.0, math.inf])
    (finding,) = rlguard.findings()
    assert "Trainer.step; step 2; batch row 3; dataset row 101\n" in finding.message
    assert finding.details == {"affected": 1, "rows": [3], "step": 2, "source_rows": [101]}


@pytest.mark.parametrize(
    ("mode", "rule", "action"), [("fix", "", "warn"), ("strict", "", "warn"), ("fix", "identical-pair=fix", "fix")]
)
def test_where_the_users_code_comes_later_only_they_can_ask_for_the_repair(core, set_check, mode, rule, action):
    def check(call):
        pairs = Dataset(length=2, identical={0: identical_pair.DUPLICATE}, users_code="collator")
        call.emit(pairs, {Remedy.DROP: lambda _: call.with_arguments(rows=[2])})

    set_check(check)
    rlguard.install(mode, rule)
    assert (core.total([1, 2]), actions()) == (3 if action == "warn" else 2, [("identical-pair", action)])
    assert ("your own collator comes after" in rlguard.findings()[0].message) == (action == "warn")


def test_no_row_is_dropped_unless_the_ranks_agree(core):
    class Disagreeing(Channel):
        def agree(self, on, patience):
            return False

    set_host(channel=Disagreeing())
    assert (core.total([5, -1]), actions()) == (4, [("identical-pair", "warn")])
    assert "no rank drops any" in rlguard.findings()[0].message


NEW_RULE = """
from rlguard.events import Rollouts
from rlguard.rules.base import Fault, Rule

RULE = Rule("long-answer", "warn", "generation", "Summary")

@RULE.on(Rollouts)
def check(rollouts):
    {first_line}
    if rows := [row for row, length in enumerate(rollouts.lengths) if length > 4]:
        yield Fault(RULE, "an answer is long", cause="cause", fix="fix", rows=rows)
"""


@pytest.fixture
def add_rule(toyrl, packages, monkeypatch):
    """Finds the rules again, in a folder that has one more file."""

    def add(first_line="pass"):
        folder = packages({"more_rules": ""}) / "more_rules"
        (folder / "long_answer.py").write_text(NEW_RULE.format(first_line=first_line))
        monkeypatch.setattr(rules, "__path__", [*rules.__path__, str(folder)])
        for name, value in zip(("RULES", "CHECKS"), catalogue.find(), strict=True):
            monkeypatch.setattr(catalogue, name, value)
        del sys.modules["rlguard.rules.long_answer"], rules.long_answer
        rlguard.install()
        return importlib.import_module("toyrl.loop").Trainer()

    return add


def test_a_new_rule_is_one_file(add_rule):
    add_rule().step([0.0, 1.125])
    assert actions() == [("long-answer", "warn")]
    assert {"trl", "verl", "skyrl"} <= {
        each.target.partition(".")[0] for each in rlguard.status() if "long-answer" in each.rules
    }
    rlguard.install(rules="long-answer=off")


@pytest.mark.parametrize(
    "bug", ["1 / 0", "rollouts.rewards = ()", "rollouts.rewards[0] = 5", "rollouts.names['a'] = 1", "del rollouts.step"]
)
def test_a_rule_with_a_bug_stands_down_alone_and_changes_nothing(add_rule, contained, capsys, bug):
    each = add_rule(bug)
    assert [each.step([0.0, 1.125]) for _ in range(2)] == [[-1.125, 1.125]] * 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "the rule long-answer stands down" in line
    assert each.step(SPOILED)[0] == 0
    assert contained.pop()


def test_a_lazy_field_is_made_once_and_only_if_it_is_read():
    made = []
    event = Rollouts(ids=lambda: made.append(None) or [[1, 2], [3]])
    assert (event.stop_reasons, made) == (None, [])
    assert event.ids == event.ids == ((1, 2), (3,))
    assert made == [None]


def test_a_lazy_field_that_fails_costs_only_the_rule_that_reads_it(add_rule, contained, capsys):
    class NoText(float):
        def __str__(self):
            raise RuntimeError

    assert add_rule().step([NoText(0), 1.0]) == [-1, 1]
    (line,) = capsys.readouterr().err.splitlines()
    assert "the rule long-answer stands down" in line and "its event's lengths: RuntimeError" in line
    assert contained.pop()


def test_a_routine_repair_is_repeated_only_under_the_settings_that_allowed_it(core):
    core.total((1, 2))
    place = next(each.place for each in registry.bindings_of("toyrl") if each.target.attribute == "total")
    policy.allow_repeats(ragged_column.reshaped(["rows"], list), place)
    repeat, batch = policy.repeaters["ragged-column"], {}
    assert repeat([set_item(batch, "first", 1)]) and [each.count for each in rlguard.findings()] == [2]
    rlguard.install("warn")
    assert not repeat([set_item(batch, "second", 2)]) and batch == {"first": 1}
