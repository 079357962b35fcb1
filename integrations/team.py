"""A team's set-up: the rules in docs/own-rules.md, evidence and a dashboard. And how to read what it leaves."""

import functools
import json
import re
import tempfile
from pathlib import Path

import rlguard
from integrations import proof
from rlguard.cli import _records, _summary

PAGE = (proof.ROOT / "docs" / "own-rules.md").read_text(encoding="utf-8")
EXAMPLES = ["acme/high-rate", "acme/short-answers", "acme/spike", "acme/system-prompt"]
_COLUMNS = ("trl", "verl", "openrlhf", "skyrl")


@functools.cache
def plugins():
    path = Path(proof.SCRATCH.name, "team_rules.py")
    path.write_text("\n\n".join(re.findall(r"```python\n(.*?)```", PAGE, re.S)), encoding="utf-8")
    return f"{path},{Path(__file__).with_name('spy.py')}"


def variables():
    return {"RLGUARD_PLUGINS": plugins(), "RLGUARD_EVIDENCE": 1}


def new_folder():
    return Path(tempfile.mkdtemp(dir=proof.SCRATCH.name))


def run(action, **settings):
    """In this process. Gives the action's outcome and the log folder."""
    logs = new_folder()
    rlguard.install(**{"log_dir": logs, "evidence": True, "plugins": plugins()} | settings)
    try:
        return proof.outcome(action), logs
    finally:
        proof.CALLED.update(each.target for each in rlguard.status() if each.calls)
        rlguard.uninstall()


def report_of(logs):
    return _summary.as_json(_records.merge(_records.files_in(logs)))


def events(logs, kind):
    lines = (json.loads(line) for path in logs.glob("spy-*.txt") for line in path.read_text().splitlines())
    return [each for each in lines if each["event"] == kind]


def assert_fields_are_as_documented(logs, framework, trainer, lacking=()):
    """`trainer` is "RL" or "offline". `lacking` are fields that a stand-in or an old release does not give."""
    assert not report_of(logs)["failed_guards"], report_of(logs)["failed_guards"]
    wrong = set()
    for kind, section in re.findall(r"^### (\w+)\n(.*?)(?=^### |\Z)", PAGE, re.S | re.M):
        seen = events(logs, kind)
        assert bool(seen) == (kind != "Rollouts" or trainer == "RL"), kind
        wrong.update((kind, name, "changeable") for each in seen for name in each["changeable"])
        for row in re.findall(r"^\| `.*", section, re.M):
            names, _, *cells = (cell.strip() for cell in row.strip("|").split("|"))
            if (cell := cells[_COLUMNS.index(framework)]) != "some":
                for name in set(re.findall(r"\w+", names)) - set(lacking):
                    wrong.update(
                        (kind, name, cell) for each in seen if (name in each["has"]) != (cell in ("✓", trainer))
                    )
    assert not wrong, sorted(wrong)


def evidence(logs, rule):
    """The rows in the files that the report names, as both `datasets` and pandas open them."""
    import datasets
    import pandas

    (found,) = [each for each in report_of(logs)["rules"] if each["rule"] == rule]
    rows = []
    assert found["evidence"], rule
    for each in found["evidence"]:
        rows += (table := datasets.Dataset.from_json(each["file"], keep_in_memory=True)).to_list()
        assert len(pandas.read_json(each["file"], lines=True)) == len(table)
    return rows


def scalars(folder):
    """rlguard's metrics in a TensorBoard log, as {tag: {step: value}}."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    logs = [EventAccumulator(str(path)).Reload() for path in Path(folder).rglob("events.out.tfevents.*")]
    found = {tag: {each.step: each.value for each in log.Scalars(tag)} for log in logs for tag in log.Tags()["scalars"]}
    assert found
    return {tag: values for tag, values in found.items() if "rlguard" in tag}
