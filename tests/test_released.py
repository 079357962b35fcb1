"""A program written against each release. Its text, and the output that the release gave, never change."""

from tests import toy

FROM_0_1_0 = """
    import json, os, subprocess, sys
    import rlguard

    rlguard.install(mode="strict", rules={"tied-group": "fix", "no-signal": "off"}, log_dir=os.environ["FOLDER"])
    from trl.trainer.utils import pad

    try:
        pad([])
    except rlguard.GuardError as error:
        print(isinstance(error, ValueError), error.rule)
    (finding,) = rlguard.findings()
    print(finding.rule, finding.action, finding.count, sorted(finding.details), finding.message.splitlines()[0])
    (status,) = [each for each in rlguard.status() if each.target == "trl.trainer.utils:pad"]
    print(status.state, status.calls, repr(status.reason), *status.rules)
    print(os.environ["RLGUARD"], os.environ["RLGUARD_RULES"], type(rlguard.__version__).__name__)
    rlguard.uninstall()
    print(rlguard.findings(), "RLGUARD" in os.environ)

    command = [sys.executable, "-m", "rlguard", "report", os.environ["FOLDER"], "--json"]
    report = json.loads(subprocess.check_output(command))
    print(*(report[key] for key in ("verdict", "processes", "guarded_processes", "failed_guards", "skipped")))
    print(report["calls"]["trl.trainer.utils:pad"], end=" ")
    print([(rule["rule"], rule["rows"], rule["count"], rule["ranks"]) for rule in report["rules"]])
"""
OUTPUT_OF_0_1_0 = """\
True empty-batch
empty-batch raise 1 ['caller'] rlguard[empty-batch]: the batch has 0 rows
active 1 '' empty-batch malformed-batch dtype-mismatch
strict no-signal=off,tied-group=fix str
[] False
findings 1 1 {} []
1 [('empty-batch', 0, 1, [])]
"""
PLUG_IN = """
import rlguard

@rlguard.rule("acme/short-answers", on=rlguard.Rollouts)
def short_answers(rollouts):
    "Our judge overrates those."
    if rows := [row for row, length in enumerate(rollouts.lengths) if length < 5]:
        return rlguard.Fault(f"{len(rows)} are short", cause="the judge", fix="add a term", rows=rows)

@rlguard.rule("acme/spike", on=rlguard.Step, default="raise")
def spike(step):
    if (step.gradient_norm or 0) > 10_000:
        yield rlguard.Fault("a spike")
"""
FROM_0_2_0 = """
    import json, os, subprocess, sys
    import rlguard

    folder = os.environ["FOLDER"]
    rlguard.install("warn", {"acme/spike": "off"}, folder, max_loss="5%", evidence=True, plugins=["team_rules"])
    print(*(os.environ[f"RLGUARD_{name}"] for name in ("RULES", "MAX_LOSS", "EVIDENCE", "PLUGINS")))
    print(sorted((*each.rules, each.state, each.calls) for each in rlguard.status() if "acme" in str(each.rules)))

    from team_rules import short_answers, spike

    fault = short_answers(rlguard.Rollouts(lengths=[3, 80]))
    print(fault.what, fault.cause, fault.fix, list(fault.rows), short_answers(rlguard.Rollouts(lengths=[80])))
    print([each.what for each in spike(rlguard.Step(number=1, gradient_norm=1e5))])
    print(rlguard.Tokens(ids=[[1, 2]]).ids, rlguard.Setup(optimizer={"lr": 0.1}).optimizer["lr"], rlguard.Step().loss)

    def command(*words):
        return subprocess.run([sys.executable, "-m", "rlguard", *words], capture_output=True, text=True)

    print("Our judge overrates those." in command("explain", "acme/short-answers").stdout)
    job = [sys.executable, "-c", "from trl.trainer.utils import pad\\ntry: pad([])\\nexcept ValueError: pass"]
    print(command("run", "--log-dir", f"{folder}2", "--fail-on", "any", "--", *job).returncode)
    print(*(command("report", f"{folder}2", "--fail-on", rule).returncode for rule in ("empty-batch", "no-signal")))
    report = json.loads(command("report", f"{folder}2", "--json").stdout)
    print(report["verdict"], report["verified"], report["rules"][0]["evidence"], "unwatched_trainers" in report)
"""
OUTPUT_OF_0_2_0 = """\
acme/spike=off 5% 1 team_rules
[('acme/short-answers', 'waiting', 0), ('acme/spike', 'skipped', 0)]
1 are short the judge add a term [0] None
['a spike']
((1, 2),) 0.1 None
True
1
1 0
findings [] [] True
"""


def test_a_program_from_0_1_0(packages, tmp_path):
    done = toy.python(FROM_0_1_0, PYTHONPATH=packages(toy.STUB_TRL), FOLDER=tmp_path / "logs")
    assert done.stdout == OUTPUT_OF_0_1_0, done.stderr


def test_a_program_from_0_2_0(packages, tmp_path):
    path = packages(toy.STUB_TRL | {"team_rules": PLUG_IN})
    done = toy.python(FROM_0_2_0, PYTHONPATH=path, FOLDER=tmp_path / "logs")
    assert done.stdout == OUTPUT_OF_0_2_0, done.stderr
