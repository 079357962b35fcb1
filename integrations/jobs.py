"""A whole command that has run in other processes, and what its guards recorded."""

import dataclasses
import json
import re
import subprocess

from integrations import proof


def guarding(folder, rules=""):
    return {"RLGUARD": 1, "RLGUARD_LOG_DIR": folder / "logs", "RLGUARD_RULES": rules}


@dataclasses.dataclass
class Job:
    done: subprocess.CompletedProcess
    result: object
    report: dict | None

    @classmethod
    def of(cls, done, folder, result):
        report = None
        if (folder / "logs").exists():
            report = json.loads(proof.python("-m", "rlguard", "report", folder / "logs", "--json").stdout)
            proof.CALLED.update(target for target, calls in report["calls"].items() if calls)
        return cls(done, result, report)

    @property
    def output(self):
        return self.done.stdout + self.done.stderr

    @property
    def rules(self):
        return [each["rule"] for each in self.report["rules"]]

    def findings(self, rule):
        return [each for found in self.report["rules"] if found["rule"] == rule for each in found["findings"]]

    def messages(self, rule):
        return [each["first"]["message"] for each in self.findings(rule)]

    def assert_stopped_by(self, rule, *phrases):
        (stop,) = [each["first"]["message"] for each in self.findings(rule) if each["action"] == "raise"]
        assert all(phrase in stop for phrase in (*phrases, "stopped the run")), stop
        assert self.done.returncode != 0 and f"rlguard[{rule}]" in self.done.stderr, self.output
        proof.PROVED.add(rule)

    def assert_healthy(self, command, expected):
        """Quiet, and it was exactly the `expected` functions whose guards were called."""
        assert self.done.returncode == 0, self.output
        assert not re.search(r"rlguard[:\[]", self.output), self.output
        assert self.report["verdict"] == "clean"
        called = sorted(target for target, calls in self.report["calls"].items() if calls)
        assert {target.partition(":")[2] for target in called} == set(expected)
        proof.DEFAULT_PATHS[command] = called
