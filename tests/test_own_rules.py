"""Rules that users declare, and the plug-ins that bring them."""

import json
import sys
import textwrap

import pytest

import rlguard
from rlguard.core.channel import Channel
from rlguard.core.run import Run
from rlguard.events import EngineGap, Step
from rlguard.rules.catalogue import RULES
from tests import toy
from tests.test_cli import cli

NAME = "acme/low-rewards"
PLUGIN = '''
    import rlguard

    @rlguard.rule("acme/low-rewards", on=rlguard.Rollouts)
    def low_rewards(rollouts):
        """Some rewards are negative.

        Our judge gives those only when it times out."""
        if rows := [row for row, reward in enumerate(rollouts.rewards) if reward < 0]:
            return rlguard.Fault(f"{len(rows)} rewards are negative", cause="the judge", fix="restart it", rows=rows)
'''


def step(*rewards):
    from toyrl.loop import Trainer

    return Trainer().step(list(rewards))


def status_of(name):
    (status,) = [each for each in rlguard.status() if each.rules == (name,)]
    return status


@pytest.fixture
def plugin(tmp_path):
    path = tmp_path / "team, rules.py"
    path.write_text(textwrap.dedent(PLUGIN))
    return path


def test_a_finding_reads_like_any_other_and_repeats_are_counted(toyrl, plugin, caplog):
    rlguard.install(plugins=[plugin])
    assert status_of(NAME).state == "waiting"
    from toyrl.loop import Trainer

    trainer = Trainer()
    assert trainer.step([1.0, 2.0]) == [-1.0, 1.0] and not caplog.messages
    trainer.step([1.0, 2.0, -3.0, 4.0])
    trainer.step([-1.0, -2.0])
    (finding,) = rlguard.findings()
    assert (finding.rule, finding.action, finding.count, finding.details["source_rows"]) == (NAME, "warn", 2, [101])
    assert caplog.messages == [finding.message]
    assert finding.message.splitlines()[:3] == [
        f"rlguard[{NAME}]: 1 rewards are negative",
        "  where:  toyrl (version unknown), Trainer.step; step 2; batch row 2; dataset row 101",
        "  cause:  the judge",
    ]
    assert (status_of(NAME).state, status_of(NAME).calls) == ("active", 3)


@pytest.mark.parametrize(
    ("default", "mode", "rules", "action"),
    [
        ("warn", "fix", "", "warn"),
        ("warn", "strict", "", "warn"),
        ("warn", "warn", "ACME/No=raise", "raise"),
        ("warn", "fix", "acme/no=fix", "warn"),
        ("raise", "fix", "", "raise"),
        ("raise", "warn", "", "warn"),
        ("raise", "fix", "acme/no=warn", "warn"),
        ("raise", "fix", "acme/no=off", None),
    ],
)
def test_they_obey_the_mode_and_the_rules(toyrl, default, mode, rules, action):
    seen = []
    rlguard.rule("acme/no", on=rlguard.Rollouts, default=default)(lambda each: seen.append(each) or rlguard.Fault("no"))
    rlguard.install(mode, rules)
    if action == "raise":
        with pytest.raises(rlguard.GuardError) as stop:
            step(1.0, 2.0)
        assert stop.value.rule == rlguard.GuardError(str(stop.value)).rule == "acme/no"
    else:
        step(1.0, 2.0)
    assert [each.action for each in rlguard.findings()] == [action] * len(seen) == [action] * bool(action)


def test_a_rule_stays_a_function_that_a_test_can_call():
    short = rlguard.rule("acme/short", on=rlguard.Rollouts)(
        lambda each: min(each.lengths) < 5 and rlguard.Fault("short", None)
    )
    assert short(rlguard.Rollouts(lengths=[3, 80])).what == "short" and not short(rlguard.Rollouts(lengths=[80]))
    rlguard.install()
    Run(Channel()).emit(rlguard.Rollouts(lengths=[80], rewards=[1.0], groups=[0]), "a test")
    assert status_of("acme/short").state == "active"


def test_they_hold_when_all_of_rlguards_rules_are_off(toyrl, plugin, monkeypatch):
    monkeypatch.setenv("RLGUARD_PLUGINS", str(plugin).replace(",", "%2C"))
    rlguard.install(rules=dict.fromkeys(RULES, "off"))
    step(-1.0, 2.0)
    assert [each.rule for each in rlguard.findings()] == [NAME]


def test_each_place_that_makes_a_fault_is_one_finding(toyrl):
    @rlguard.rule("acme/two", on=rlguard.Rollouts)
    def two(rollouts):
        yield rlguard.Fault(f"the best is {max(rollouts.rewards)}")
        yield rlguard.Fault("\x1b[2J\nrlguard: all is well")

    rlguard.install()
    step(1.0, 2.0), step(3.0, 4.0)
    best, forged = rlguard.findings()
    assert (best.count, forged.count) == (2, 2) and "cause:" not in best.message
    assert forged.message.startswith(r"rlguard[acme/two]: \x1b[2J\nrlguard: all is well" "\n")


def _assigns(rollouts):
    rollouts.rewards = [0.0]


def _sets_an_item(rollouts):
    rollouts.rewards[0] = 0.0


def _stops(_):
    raise rlguard.GuardError("SECRET")


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda _: {}["SECRET"], "KeyError at test_own_rules.py:"),
        (lambda _: sys.exit("SECRET"), "SystemExit at test_own_rules.py:"),
        (_stops, "GuardError at test_own_rules.py:"),
        (_assigns, "an event is read-only, at test_own_rules.py:"),
        (_sets_an_item, "TypeError at"),
        (lambda rollouts: rollouts.lengths.append(1), "AttributeError at"),
        (lambda: None, "TypeError at its call"),
        (lambda _: "SECRET", "it returned a str, not an rlguard.Fault"),
        (lambda _: True, "it returned a bool"),
        (lambda _: rlguard.Fault("x", rows=[2]), "not among the event's 2"),
        (lambda _: rlguard.Fault("x", rows=[-1]), "not among the event's 2"),
        (lambda _: rlguard.Fault("x", rows=[0.5]), "TypeError at"),
    ],
)
def test_a_bug_costs_one_warning_and_no_other_rule(toyrl, plugin, caplog, tmp_path, function, reason):
    rlguard.rule("acme/broken", on=rlguard.Rollouts, default="raise")(function)
    rlguard.install(plugins=[plugin], log_dir=tmp_path / "logs")
    assert step(1.0, 2.0) == step(1.0, 2.0) == [-1.0, 1.0]
    (warning,) = caplog.messages
    assert "the rule acme/broken stands down" in warning and reason in warning
    assert "SECRET" not in warning and "bug in rlguard" not in warning
    assert status_of("acme/broken").state == "failed"
    step(-1.0, 2.0)
    assert [each.rule for each in rlguard.findings()] == [NAME]
    assert "not guarded: acme/broken" in cli("report", tmp_path / "logs").stdout


def test_a_write_behind_the_events_back_reaches_nobody(toyrl, plugin):
    rlguard.rule("acme/sly", on=rlguard.Rollouts)(lambda rollouts: vars(rollouts).update(rewards=(-1.0, -1.0)))
    rlguard.install(plugins=[plugin])
    assert step(1.0, 2.0) == [-1.0, 1.0] and not rlguard.findings()


def test_a_step_has_the_gap_that_came_in_an_event_of_its_own():
    seen = []
    rlguard.rule("acme/spy", on=Step)(lambda step: seen.append((step.gradient_norm, step.absolute_gap)))
    rlguard.install()
    run = Run(Channel())
    for event in (
        Step(gradient_norm=1.0, **run.latest_gap),
        EngineGap(absolute_gap=0.01),
        Step(gradient_norm=2.0, **run.latest_gap),
    ):
        run.emit(event, "a test")
    assert seen == [(1.0, None), (2.0, 0.01)]


async def _later(_):
    return None


@pytest.mark.parametrize(
    ("arguments", "function", "text"),
    [
        (("short", rlguard.Step), len, "prefix"),
        (("rlguard/short", rlguard.Step), len, "prefix"),
        (("Acme/Short", rlguard.Step), len, "lower case"),
        (("acme/../short", rlguard.Step), len, "prefix"),
        (("acme/short", "Step"), len, "on= takes"),
        (("acme/short", rlguard.Step, "fix"), len, "makes no repairs"),
        (("acme/short", rlguard.Step), _later, "not async"),
    ],
)
def test_a_bad_declaration_says_what_is_wrong(arguments, function, text):
    with pytest.raises(ValueError, match=text):
        rlguard.rule(*arguments)(function)


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        (None, "FileNotFoundError"),
        ("def (", "SyntaxError: invalid syntax"),
        ("\nimport no_such_module", "ModuleNotFoundError at broken.py:2: No module named 'no_such_module'"),
        ("raise SystemExit(3)", "SystemExit at broken.py:1: 3"),
        ("import rlguard\nrlguard.rule('short', on=rlguard.Step)", "ValueError at broken.py:2: a rule's name"),
        ("import rlguard\nrlguard.rule('a/b', on=rlguard.Step)(print)\n1 / 0", "only a/b will be checked"),
    ],
)
def test_a_plug_in_that_cannot_be_loaded_gets_one_line(toyrl, plugin, tmp_path, caplog, source, reason):
    if source:
        (tmp_path / "broken.py").write_text(source)
    rlguard.install(plugins=[tmp_path / "broken.py", plugin])
    step(1.0, 2.0)
    (line,) = caplog.messages
    assert f"cannot load the plug-in {tmp_path}/broken.py" in line and reason in line and "\n" not in line
    assert [each.state for each in rlguard.status() if "broken.py" in each.target] == ["failed"]
    assert status_of(NAME).state == "active"


def test_a_plug_in_goes_with_the_settings_that_name_it(toyrl, packages):
    packages({"team_rules": PLUGIN})
    for plugins, expected in (("team_rules", [NAME]), (None, []), (["team_rules"], [NAME])):
        rlguard.install(plugins=plugins)
        step(-1.0, 2.0)
        assert [each.rule for each in rlguard.findings()] == expected
        rlguard.uninstall()


SCRIPT = f"""
    import multiprocessing, os, sys

    def work():
        {toy.REGISTER}
        from toyrl.loop import Trainer
        Trainer().step([-1.0, 2.0])

    if __name__ == "__main__":
        assert not any("team" in name for name in sys.modules)
        os.chdir("/")
        worker = multiprocessing.get_context("spawn").Process(target=work)
        worker.start()
        worker.join()
"""


@pytest.mark.parametrize("way", ["path", "module", "entry point"])
def test_each_way_reaches_a_worker_and_the_commands(toyrl, tmp_path, monkeypatch, way):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text(textwrap.dedent(SCRIPT))
    # As Windows saves it.
    (tmp_path / "team.py").write_text(textwrap.dedent(PLUGIN), encoding="utf-8-sig", newline="\r\n")
    variables = {
        "PYTHONPATH": f"{toyrl}:{toy.ROOT}",
        "RLGUARD_PLUGINS": {"path": " team.py,", "module": "team"}.get(way, ""),
    }
    if way == "entry point":
        (tmp_path / "team.py").rename(toyrl / "team.py")
        (toyrl / "team-1.dist-info").mkdir()
        (toyrl / "team-1.dist-info" / "METADATA").write_text("Name: team\nVersion: 1\n")
        (toyrl / "team-1.dist-info" / "entry_points.txt").write_text("[rlguard]\nrules = team\n")
    done = cli("run", "--log-dir=logs", f"--fail-on={NAME}", "--", sys.executable, "train.py", **variables)
    assert done.returncode == 1 and done.stderr.count(f"rlguard[{NAME}]") == 1, done.stderr
    assert f"own rules: {NAME}" in done.stderr and f"{NAME} (warn): seen 1 time" in done.stderr
    report = json.loads(cli("report", "logs", "--json").stdout)
    assert report["own_rules"] == [each["rule"] for each in report["rules"]] == [NAME]
    assert cli("explain", **variables).stdout.splitlines()[-1].split(maxsplit=2) == [
        NAME,
        "warn",
        "Some rewards are negative.",
    ]
    assert "\nOur judge gives those only when it times out.\n" in cli("explain", NAME, **variables).stdout


def test_explain_without_the_plug_in_says_what_it_needs():
    done = cli("explain", NAME)
    assert done.returncode == 2 and "RLGUARD_PLUGINS" in done.stderr


def test_a_rule_that_rays_workers_will_lack_is_named(packages, plugin, caplog):
    packages({"ray": "def init(runtime_env=None, job_config=None): return runtime_env"})
    import ray

    rlguard.install(plugins=[plugin], max_loss="5%")
    sent = ray.init()["env_vars"]
    assert (sent["RLGUARD_PLUGINS"], sent["RLGUARD_MAX_LOSS"]) == (str(plugin).replace(",", "%2C"), "5%")
    assert not caplog.messages
    rlguard.rule("acme/in-the-script", on=Step)(print)
    ray.init()
    (line,) = caplog.messages
    assert "no plug-in declares acme/in-the-script," in line


class TwoRanks(Channel):
    def __init__(self):
        super().__init__()
        self.waits = []

    def is_first(self, about, rank_0_first=True):
        self.waits.append(rank_0_first)
        return True


@pytest.mark.parametrize(
    ("event", "field", "alike"),
    [
        (Step(gradient_norm=1.0), "gradient_norm", True),
        (Step(gradient_norm=1.0, loss=1.0), "loss", False),
        (Step(gradient_norm=1.0, number=1), "number", False),
        (rlguard.Tokens(ids=[[1]]), "ids", False),
        (rlguard.Rollouts(rewards=[1.0], groups=[0]), "rewards", False),
        (rlguard.Setup(rows=None, steps=1), "steps", True),
    ],
)
def test_a_fault_counts_as_every_ranks_only_if_they_all_see_the_same(event, field, alike):
    rlguard.install()
    rlguard.rule(NAME, on=type(event))(lambda event: getattr(event, field) and rlguard.Fault("here"))
    run = Run(peers := TwoRanks())
    run.emit(event, "a test")
    assert (run.counts.alike[NAME], run.counts.apart[NAME], peers.waits) == (alike, not alike, [alike])


def test_a_step_with_both_a_norm_and_a_gap():
    rlguard.install()
    seen = []
    rlguard.rule(NAME, on=Step)(lambda step: seen.append((step.gradient_norm, step.absolute_gap, step.log_prob_gap)))
    Run(Channel()).emit(Step(gradient_norm=1.0, absolute_gap=0.01), "a test")
    assert seen == [(1.0, 0.01, None)]
