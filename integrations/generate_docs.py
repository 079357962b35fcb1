"""Rewrites the parts of the docs that come from the rules' pages and the sweep's results."""

import functools
import json
import re
from pathlib import Path

from integrations.releases import RELEASES, WITH_LONG_TAIL, newest
from rlguard.cli.explain import sections
from rlguard.rules.catalogue import RULES

ROOT = Path(__file__).parent.parent
FRAMEWORKS = {"trl": "TRL", "verl": "verl", "openrlhf": "OpenRLHF", "skyrl": "SkyRL"}
QUESTIONS = {
    "Data: does all of it reach training?": "dropped-rows identical-pair malformed-row empty-dataset zero-steps "
    "batch-stride empty-batch malformed-batch ragged-column dtype-mismatch",
    "Tokens: is the model taught the right ones?": "stop-token cut-text no-loss-tokens template-mismatch doubled-bos "
    "unknown-token unsampled-token image-mismatch leaky-packing",
    "Rewards: do they carry a signal?": "non-finite-reward malformed-reward no-signal dead-reward tied-group "
    "reward-head failed-rollout empty-response generation-failed generation-order resampling unused-setting",
    "Learning: does the model really change?": "non-finite-step frozen-weights lost-update lost-gradient "
    "policy-mismatch shared-reference reference-mismatch",
    "Later: does the run keep what it has learned?": "collapse reward-conflict",
    "Lifecycle: does the job go on, and end properly?": "stalled out-of-memory",
    "Checkpoints: is what was trained saved, and does a resume continue it?": "bad-checkpoint unsaved-steps bad-resume",
}
assert sorted(" ".join(QUESTIONS.values()).split()) == sorted(RULES), "each rule answers one question"


def table(header, rows):
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


@functools.cache
def proved_on(framework):
    """Return the rules whose fault some test has produced and seen named, on a release of that framework."""
    proved = {rule for each in RELEASES if each.framework == framework for rule in results_of(each)["rules_proved"]}
    # TRL's environments have no DeepSpeed, so its test of that rule runs in OpenRLHF's.
    return proved | ({"lost-gradient"} if framework == "trl" else set())


def rules_by_question():
    return "\n\n".join(
        f"## {question}\n\n{rule_pages([RULES[name] for name in names.split()])}"
        for question, names in QUESTIONS.items()
    )


def overview():
    rows = [
        [question, ", ".join(f"[`{name}`](docs/rules.md#{name})" for name in names.split())]
        for question, names in QUESTIONS.items()
    ]
    return table(["Question", "Rules"], rows)


def index():
    rows = [
        [f"[`{name}`](#{name})", RULES[name].summary, RULES[name].default]
        + ["✓" if name in proved_on(package) else "" for package in FRAMEWORKS]
        for name in " ".join(QUESTIONS.values()).split()
    ]
    return table(["Rule", "Fault", "Default", *FRAMEWORKS.values()], rows)


def rule_pages(rules):
    pages = []
    for rule in rules:
        lines = [f"### {rule.name}", f"{rule.summary}. Default action: `{rule.default}`."]
        for heading, text in sections(rule).items():
            lines.append(f"**{heading}.**" + ("\n\n" if text.startswith("- ") else "\n") + text)
        pages.append("\n\n".join(lines))
    return "\n\n".join(pages)


def compatibility():
    rows = []
    for release in RELEASES:
        results = results_of(release)
        states = results["guards"]
        tests = results["tests"]
        rows.append(
            [
                release.name + " (CI)" * release.in_ci,
                results["python"].rpartition(".")[0],
                f"{list(states.values()).count('active')}"
                + f", {list(states.values()).count('failed')} failed" * ("failed" in states.values()),
                str(len(results["called"])),
                f"{tests['passed']} pass" + f", {tests['failed']} FAIL" * bool(tests["failed"]),
                ", ".join(f"`{name}`" for name in sorted(proved_on(release.framework) - set(results["rules_proved"]))),
                "; ".join(results["fixed_upstream"]),
            ]
        )
    header = ["Release", "Python", "Targets attached", "Targets called", "Tests"]
    return table([*header, "Fault not shown", "Fixed upstream"], rows)


def default_paths():
    """For each whole command, the targets whose guards a healthy run calls, and those that are only attached."""
    rows = []
    for framework in FRAMEWORKS:
        release = newest(framework)
        results = results_of(release)
        for command, called in sorted(results["default_paths"].items()):
            rows.append([f"{release.name}, {command}", names(called)])
        attached = {target for target, state in results["guards"].items() if state == "active"}
        if idle := attached - results["called"]:
            rows.append([f"{release.name}: attached, and called in no test", names(idle)])
    return table(["Run", "Guarded functions"], rows)


def names(targets):
    return ", ".join(f"`{name}`" for name in sorted({target.partition(":")[2] for target in targets}))


def results_of(release):
    """With those of its long tail, where it has one."""
    folder = ROOT / "integrations" / "results"
    results = json.loads((folder / f"{release.name}.json").read_text())
    if release.framework in WITH_LONG_TAIL and release == newest(release.framework):
        more = json.loads((folder / f"{release.name}-long-tail.json").read_text())
        results["tests"] = {outcome: count + more["tests"][outcome] for outcome, count in results["tests"].items()}
        results["rules_proved"] += more["rules_proved"]
        results["called"] += more["called"]
        results["fixed_upstream"] = sorted({*results["fixed_upstream"], *more["fixed_upstream"]})
        results["default_paths"] = more["default_paths"] | results["default_paths"]
    results["called"] = set(results["called"]) & results["guards"].keys()
    return results


def generated():
    """Each page with its marked block brought up to date."""
    for name, block in {
        "README.md": overview,
        "docs/rules.md": lambda: f"{index()}\n\n{rules_by_question()}",
        "docs/compatibility.md": compatibility,
        "docs/development.md": default_paths,
    }.items():
        before, _, after = re.split(
            r"(<!-- generated by `make docs` -->.*<!-- end -->)", (ROOT / name).read_text(encoding="utf-8"), flags=re.S
        )
        yield ROOT / name, f"{before}<!-- generated by `make docs` -->\n{block()}\n<!-- end -->{after}"


if __name__ == "__main__":
    for path, text in generated():
        path.write_text(text, encoding="utf-8")
