"""A program written against 0.1.0. Its text and its expected output never change."""

from tests import toy

PROGRAM = """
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
OUTPUT = """\
True empty-batch
empty-batch raise 1 ['caller'] rlguard[empty-batch]: the batch has 0 rows
active 1 '' empty-batch malformed-batch dtype-mismatch
strict no-signal=off,tied-group=fix str
[] False
findings 1 1 {} []
1 [('empty-batch', 0, 1, [])]
"""


def test_a_program_from_0_1_0(packages, tmp_path):
    done = toy.python(PROGRAM, PYTHONPATH=packages(toy.STUB_TRL), FOLDER=tmp_path / "logs")
    assert done.stdout == OUTPUT, done.stderr
