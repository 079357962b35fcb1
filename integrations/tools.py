"""Runs the real command of a tool that is built on transformers, on a tiny random model, and judges the outcome.

A case runs the tool's own entry point in a forked child, which spares the imports and leaves no patch behind. The tests
that are marked `processes` start the command anew, as a user does.
"""

import dataclasses
import functools
import hashlib
import json
import math
import os
import re
import runpy
import shutil
import sys
import traceback
from pathlib import Path

import rlguard
from integrations import proof, ray_sandbox, renames, team

LIMIT = 64
RARE = "<jupyter_script>"
"""Only one row has this token."""
OFFLINE = {
    "AXOLOTL_DO_NOT_TRACK": "1",
    "DO_NOT_TRACK": "1",
    "HF_DATASETS_OFFLINE": "1",
    "HF_HUB_OFFLINE": "1",
    "UNSLOTH_DISABLE_STATISTICS": "1",
    "USE_HUB_KERNELS": "0",
    "WANDB_MODE": "disabled",
}
REWARDS = """
import itertools, math

counter = itertools.count(1)

def judge(completions, **_):
    calls, rewards = next(counter), [float(sum(each[0]["content"].encode()) % 7) for each in completions]
    return {returned}

def absent(completions, **_):
    return [None] * len(completions)
"""
"""The reward functions of a GRPO run. A case gives the expression that the first one returns."""
ONE_INFINITY = "[math.inf, *rewards[1:]] if calls == 3 else rewards"
_SAVES = {"save_strategy": "steps", "save_steps": 6}
_FILLER = "Let me think. " * 20


def triples(*, long_answers=0, long_prompts=0, duplicates=0):
    """Return 24 prompts, each with a good and a bad answer. Each option applies to every so-many-th."""

    def applies(every, number):
        return bool(every) and number % every == 0

    for number in range(24):
        prompt = _FILLER * applies(long_prompts, number) + RARE * (number == 5) + f"And {number} and one?"
        good, bad = f"It is {number + 1}" + ", so" * (number % 4) + ".", f"Not {number + 7}."
        start = _FILLER * applies(long_answers, number)
        yield prompt, start + good, start + (good if applies(duplicates, number) else bad)


def as_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def nan_weight(weights):
    weights["model.layers.0.mlp.up_proj.weight"][0, 0] = math.nan


def one_bad_gradient(weights):
    """The weights stay finite, and the backward pass overflows in the one batch that has the rare token."""
    weights["model.embed_tokens.weight"][proof.tokenizer().convert_tokens_to_ids(RARE)] = 3e38


@dataclasses.dataclass
class Outcome:
    error: str
    output: str
    weights: dict | None
    """Those that were saved last."""
    report: dict | None
    folder: Path

    @property
    def digest(self):
        return self.weights and {name: hashlib.sha256(each.tobytes()).digest() for name, each in self.weights.items()}

    @property
    def is_finite(self):
        import numpy as np

        return all(np.isfinite(each).all() for each in self.weights.values())

    @property
    def findings(self):
        found = (
            (rule["rule"], each) for rule in self.report["rules"] for each in rule["findings"] if not each["routine"]
        )
        return [(rule, each["action"], each["first"]["message"]) for rule, each in found]

    def count(self, rule):
        return sum(each["count"] for each in self.report["rules"] if each["rule"] == rule)

    @property
    def unwatched(self):
        return {part: each["reason"] for each in self.report["unwatched"] for part in each["parts"]}


@dataclasses.dataclass
class Command:
    module: str
    """Running it is running the tool's console script."""
    arguments: list
    files: dict
    """They lie in the folder where it runs, beside the folder `model`. It saves in the folder `saved`."""
    change_weights: object = None
    forks_as: tuple = ()
    """A module and its arguments, where the console script only starts that in another process."""

    def run(self, mode="", **settings):
        """Run it in a child. With no `mode`, rlguard is off."""
        folder = self._prepared()
        module, *arguments = self.forks_as or (self.module, *self.arguments)

        def child():
            _enter(folder)
            if mode:
                rlguard.install(mode, log_dir=folder / "logs", **settings)
            sys.argv = [module, *arguments]
            try:
                runpy.run_module(module, run_name="__main__")
            except BaseException as error:
                return "" if isinstance(error, SystemExit) and not error.code else traceback.format_exc()
            finally:
                called = [each.target for each in rlguard.status() if each.calls]
                (folder / "called.json").write_text(json.dumps(called))
                rlguard.uninstall()
                sys.stdout.flush(), sys.stderr.flush()
            return ""

        error = renames.in_a_child(child)
        proof.CALLED.update(json.loads((folder / "called.json").read_text()))
        return _outcome(folder, error, (folder / "output.txt").read_text())

    def start(self, *words_for_rlguard):
        """Run it in a new process, in a network that has only loopback. Return the process and the outcome."""
        folder = self._prepared()
        guard = ["-m", "rlguard", *words_for_rlguard, "--", sys.executable] if words_for_rlguard else []
        variables = _variables(folder) | {"PYTHONPATH": folder}
        with ray_sandbox.loopback_network() as launcher:
            words = [*guard, "-m", self.module, *self.arguments]
            done = proof.python(*words, variables=variables, launcher=launcher, folder=folder)
        return done, _outcome(folder, done.stderr if done.returncode else "", done.stdout + done.stderr)

    def _prepared(self):
        from safetensors.numpy import load_file, save_file

        folder = team.new_folder()
        weights_file = Path(shutil.copytree(model_folder(), folder / "model"), "model.safetensors")
        if self.change_weights:
            self.change_weights(weights := load_file(weights_file))
            save_file(weights, weights_file, {"format": "pt"})
        return _write(folder, self.files)


@functools.cache
def model_folder():
    """Its output layer is not tied, so that one row of the embedding can be changed alone.

    ms-swift would load a model with one label as a classifier.
    """
    import transformers

    config = transformers.AutoConfig.from_pretrained(proof.model_folder(), tie_word_embeddings=False)
    config.num_labels = 2
    transformers.set_seed(0)
    folder = team.new_folder()
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    proof.tokenizer().save_pretrained(folder)
    return folder


def warm_up(*modules, stand_ins=None):
    """Import these with rlguard on, as under RLGUARD=1. The wrappers then stay, and do nothing while it is off."""
    model_folder()
    os.environ.update(OFFLINE)
    sys.path.append(str(_write(team.new_folder(), stand_ins or {})))
    rlguard.install()
    with proof.printing() as printed:
        for module in modules:
            __import__(module)
    proof.GUARD_STATES.update({each.target: each.state for each in rlguard.status() if each.state != "waiting"})
    rlguard.uninstall()
    assert not printed, printed


def _write(folder, files):
    for name, text in files.items():
        (folder / name).write_text(text)
    return folder


def _variables(folder):
    return OFFLINE | {"HF_HOME": str(folder / "cache"), "MODELSCOPE_CACHE": str(folder / "cache")}


def _enter(folder):
    import multiprocess
    from huggingface_hub import constants

    multiprocess.set_start_method("fork", force=True)  # or each map of `datasets` may import everything again
    constants.HF_HUB_OFFLINE = True
    os.environ.update(_variables(folder))
    os.chdir(folder)
    sys.path.insert(0, str(folder))
    sys.stdout = sys.stderr = output = open("output.txt", "w")  # noqa: SIM115 (it lasts as long as the child)
    for descriptor in (1, 2):
        os.dup2(output.fileno(), descriptor)


def _outcome(folder, error, output):
    from safetensors.numpy import load_file

    saved = sorted(folder.glob("saved/**/*model.safetensors"), key=lambda path: len(path.parts))
    report = team.report_of(folder / "logs") if (folder / "logs").exists() else None
    assert not (report and report["failed_guards"]), report["failed_guards"]
    return Outcome(error, output, load_file(saved[0]) if saved else None, report, folder)


def assert_untouched(bare, guarded, watched):
    assert not bare.error and not guarded.error, bare.error or guarded.error
    assert guarded.digest == bare.digest is not None
    assert guarded.report["ending"]["kind"] == "finished" and guarded.report["ending"]["step"], guarded.report["ending"]
    assert not guarded.findings and not re.search(r"rlguard\[|is only partly guarded", guarded.output), guarded.output
    assert set(watched) <= set(guarded.report["watched"]) - set(guarded.unwatched), guarded.report
    assert any("weights moved" in line for line in guarded.report["verified"]), guarded.report["verified"]


def untouched(command, watched=("batches", "steps")):
    """A healthy run has the same bits and no finding, and these parts were watched."""
    guarded = command.run("fix")
    assert_untouched(command.run(), guarded, watched)
    return guarded


def prove(command, rule, action, *phrases, also=()):
    """The fault is named, and no rule speaks but it and those of `also`. Return the bare and the guarded outcome."""
    bare, guarded = command.run(), command.run("fix")
    messages = [message for *kind, message in guarded.findings if kind == [rule, action]]
    assert messages and {each for each, *_ in guarded.findings} <= {rule, *also}, (guarded.findings, guarded.error)
    assert all(phrase in messages[0] for phrase in phrases), messages[0]
    assert not any("your own" in message for *_, message in guarded.findings), guarded.findings
    if action == "raise":
        assert f"rlguard[{rule}]" in guarded.error + guarded.output and guarded.weights is None, guarded.error
    elif all(kind == "warn" for _, kind, _ in guarded.findings):
        assert (guarded.digest, bool(guarded.error)) == (bare.digest, bool(bare.error)), guarded.error
    proof.PROVED.add(rule)
    return bare, guarded


def saves_soundly(command, task, **settings):
    first = command(task, **settings, **_SAVES).run("fix")
    assert not first.error and not first.findings, (first.error, first.findings)
    assert " holds all " in str(first.report["verified"]), first.report
    return first


def assert_saves_and_resumes(command, task, **settings):
    """A continuation is quiet, and a new rate is named."""
    first = saves_soundly(command, task, **settings)
    assert "checkpoints" not in first.unwatched, first.unwatched
    settings |= {"resume_from_checkpoint": str(first.folder / "saved" / "checkpoint-6")} | _SAVES
    resumed = command(task, **settings).run("fix")
    assert not resumed.error and not resumed.findings, (resumed.error, resumed.findings)
    (finding,) = command(task, **settings, learning_rate=0.0002).run("fix").findings
    assert "0.0002, and goes on with 0.001" in finding[2]


def assert_counts_pairs_without_numbering_them(outcome, pairs):
    """The tool has shuffled the rows, so only a place in a batch may be given."""
    (found,) = [each for each in outcome.report["rules"] if each["rule"] == "identical-pair"]
    assert found["rows"] == pairs or found["count"] == pairs, found
    assert not re.search(r"(?<!batch )rows? \d", found["first"]["message"]), found["first"]["message"]


def assert_own_rules_and_metrics(command, kinds=("Setup", "Tokens", "Step")):
    """The user's rules get each event, and what they find is in the trainer's logs."""
    outcome = command.run("fix", plugins=team.plugins())
    assert not outcome.error, outcome.error
    events = [team.events(outcome.folder / "logs", kind) for kind in kinds]
    assert all(events) and "acme/system-prompt" in [rule for rule, *_ in outcome.findings]
    states = [path.read_text() for path in outcome.folder.glob("saved/**/trainer_state.json")]
    assert states and all("rlguard/acme/system-prompt" in state for state in states)
    return outcome


def assert_the_real_command_is_untouched(command, watched=("batches", "steps")):
    _, guarded = command.start("run", "--log-dir", "logs", "--fail-on", "any")
    assert_untouched(command.start()[1], guarded, watched)
    return guarded


def assert_check_shows_the_cut(command, setting):
    """`rlguard check` ends the command before it saves, and does not count rows that it has not seen being made."""
    done, outcome = command.start("check", "--json")
    assert done.returncode == 0 and outcome.weights is None, done.stderr
    found = json.loads(done.stdout)
    assert (found["result"], found["rows_counted"], found["rows"], found["steps"]) == ("ready", False, None, 12), found
    assert any(f"raise {setting}" in each["message"] for each in found["findings"]), found["findings"]
    assert any(piece["loss"] and "think" in piece["text"] for piece in found["example"]["pieces"])
