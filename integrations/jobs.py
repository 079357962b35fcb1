"""A whole command that has run in other processes, and what its guards recorded."""

import dataclasses
import json
import re
import subprocess
from pathlib import Path

from integrations import proof


def guarding(folder, rules=""):
    return {"RLGUARD": 1, "RLGUARD_LOG_DIR": folder / "logs", "RLGUARD_RULES": rules}


@dataclasses.dataclass
class Job:
    done: subprocess.CompletedProcess
    result: object
    report: dict | None
    logs: Path
    called: set
    """From the record itself, as the report leaves out the hooks that only serve another."""

    @classmethod
    def of(cls, done, folder, result):
        report = None
        if (folder / "logs").exists():
            report = json.loads(proof.python("-m", "rlguard", "report", folder / "logs", "--json").stdout)
        events = [json.loads(line) for path in folder.glob("logs/*.jsonl") for line in path.read_text().splitlines()]
        called = {event["target"] for event in events if event["event"] == "guard" and event["calls"]}
        called = {target for target in called if ":" in target} - {"ray:init"}
        proof.CALLED.update(called)
        return cls(done, result, report, folder / "logs", called)

    @property
    def output(self):
        return self.done.stdout + self.done.stderr

    @property
    def ending(self):
        return self.report["ending"]

    @property
    def rules(self):
        """rlguard's own."""
        return [each["rule"] for each in self.report["rules"] if "/" not in each["rule"]]

    def findings(self, rule):
        return [each for found in self.report["rules"] if found["rule"] == rule for each in found["findings"]]

    def messages(self, rule):
        return [each["first"]["message"] for each in self.findings(rule)]

    def assert_stopped_by(self, rule, *phrases):
        (stop,) = [each["first"]["message"] for each in self.findings(rule) if each["action"] == "raise"]
        assert all(phrase in stop for phrase in (*phrases, "stopped the run")), stop
        assert self.done.returncode != 0 and f"rlguard[{rule}]" in self.done.stderr, self.output
        assert (self.ending["kind"], self.ending["rule"]) == ("stopped", rule), self.ending
        proof.PROVED.add(rule)

    def assert_healthy(self, command, expected):
        """Quiet, and the guards on the `expected` functions were called."""
        assert self.done.returncode == 0, self.output
        assert not re.search(r"rlguard[:\[]", self.output), self.output
        assert self.report["verdict"] == "clean"
        assert self.ending["kind"] == "finished" and self.ending["step"] == self.ending["steps"] > 0, self.ending
        uncalled = set(expected) - {target.partition(":")[2] for target in self.called}
        assert not uncalled, uncalled
        proof.DEFAULT_PATHS[command] = sorted(self.called)
