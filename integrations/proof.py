"""The ways in which a guard is proved: the fault unguarded, the outcome guarded, and healthy input unchanged."""

import contextlib
import dataclasses
import functools
import importlib.metadata
import json
import logging
import os
import re
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import rlguard
from rlguard.cli import _records, _summary, doctor

ROOT = Path(__file__).parent.parent
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMALL_VOCABULARY = 2500
SCRATCH = tempfile.TemporaryDirectory(prefix="rlguard-tests-")

# For the compatibility table.
PROVED = set()
FIXED_UPSTREAM = set()
GUARD_STATES = {}
CALLED = set()
DEFAULT_PATHS = {}
"""For each whole command, the targets whose guards a healthy run calls."""


def version(distribution):
    return tuple(int(number) for number in re.findall(r"\d+", importlib.metadata.version(distribution))[:3])


def needs(condition, what):
    """Only for a code path that this release lacks. A missing framework fails at import."""
    return pytest.mark.skipif(not condition, reason=f"this release has no {what}")


def long_tail(*cases):
    """Mark these cases of a parametrised test as variants that only the sweep runs."""
    return [pytest.param(*(each if type(each) is tuple else [each]), marks=pytest.mark.long_tail) for each in cases]


together_and_alone = pytest.mark.parametrize("alone", [False, *long_tail(True)], ids=["together", "alone"])
"""One run can hold many bugs or renames, which is quick. The sweep also gives each a run of its own."""


@functools.cache
def tokenizer_folder(name=None):
    """By default SmolLM2's tokenizer cut to its commonest tokens, as `datasets` hashes it for every map."""
    from tokenizers import Tokenizer
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    words = AutoTokenizer.from_pretrained(name or SMOL)
    if name is None:
        spec = json.loads(words.backend_tokenizer.to_str())
        model = spec["model"]
        model["vocab"] = {token: number for token, number in model["vocab"].items() if number < SMALL_VOCABULARY}
        model["merges"] = [parts for parts in model["merges"] if {*parts, "".join(parts)} <= model["vocab"].keys()]
        kept = {key: getattr(words, key) for key in ("bos_token", "eos_token", "pad_token", "chat_template")}
        words = PreTrainedTokenizerFast(
            tokenizer_object=Tokenizer.from_str(json.dumps(spec)),
            model_input_names=["input_ids", "attention_mask"],
            **kept,
        )
    folder = tempfile.mkdtemp(dir=SCRATCH.name)
    words.save_pretrained(folder)
    return folder


@functools.cache
def tokenizer(name=None, **options):
    from transformers import AutoTokenizer

    loaded = AutoTokenizer.from_pretrained(tokenizer_folder(name), **options)
    loaded.eos_token = loaded.eos_token or loaded.sep_token
    loaded.pad_token = loaded.pad_token or loaded.eos_token
    return loaded


@functools.cache
def model_folder(head="CausalLM", words=None):
    """A one-layer random Llama, saved with its tokenizer, because trainers reload both by path."""
    import torch
    import transformers

    words = words or tokenizer()
    special = {f"{name}_token_id": getattr(words, f"{name}_token_id") for name in ("pad", "bos", "eos")}
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=len(words), tie_word_embeddings=True, num_labels=1, **sizes, **special)
    folder = tempfile.mkdtemp(dir=SCRATCH.name)
    torch.manual_seed(0)
    getattr(transformers, f"AutoModelFor{head}").from_config(config).save_pretrained(folder)
    words.save_pretrained(folder)
    return folder


def chat(*texts):
    return [{"role": ("user", "assistant")[turn % 2], "content": text} for turn, text in enumerate(texts)]


@dataclasses.dataclass
class Crash:
    error: BaseException

    def is_a(self, kind, text=""):
        return type(self.error) is kind and text in str(self.error)


def outcome(action):
    try:
        return action()
    except Exception as error:
        return Crash(error)


def bits(value):
    """A form that is equal only for identical values, types and shapes, NaN included."""
    if isinstance(value, Crash):
        return "crash", type(value.error)
    if dataclasses.is_dataclass(value):
        return bits(vars(value))
    if hasattr(value, "items"):
        return {key: bits(each) for key, each in value.items()}
    if isinstance(value, (list, tuple)):
        return type(value), [bits(each) for each in value]
    if hasattr(value, "dtype") and hasattr(value, "shape"):
        if hasattr(value, "detach"):
            return value.dtype, value.shape, value.detach().double().numpy().tobytes()
        return value.dtype, value.shape, bits(value.tolist())
    return repr(value)


@dataclasses.dataclass
class Guarded:
    result: object
    findings: list
    calls: int
    printed: list

    @property
    def rules(self):
        return [finding.rule for finding in self.findings]

    @property
    def messages(self):
        """The rules whose findings were printed."""
        return re.findall(r"^rlguard\[(.*?)\]", "\n".join(self.printed), re.M)


@contextlib.contextmanager
def printing():
    """Give a list of what rlguard says within the block."""
    printed = []

    def note(record):
        printed.append(record.getMessage())
        return True

    logging.getLogger("rlguard").addFilter(note)
    try:
        yield printed
    finally:
        logging.getLogger("rlguard").removeFilter(note)


def guarded(action, mode=None, rules=None, **settings):
    with printing() as printed:
        rlguard.install(mode, rules, **settings)
        try:
            result, guards = outcome(action), rlguard.status()
            CALLED.update(each.target for each in guards if each.calls)
            return Guarded(result, rlguard.findings(), sum(each.calls for each in guards), printed)
        finally:
            rlguard.uninstall()


@dataclasses.dataclass
class Proof:
    bare: object
    result: object
    finding: object
    findings: list
    messages: list


def prove(action, rule, expected_action, *phrases, rules=None):
    """Runs the action unguarded, in warn mode and guarded. Warn mode must see the fault and change nothing."""
    bare = outcome(action)
    logs = Path(tempfile.mkdtemp(dir=SCRATCH.name))
    watched = guarded(action, "warn", log_dir=logs, evidence=True)
    _assert_datasets_rows_are_saved(watched.findings, logs)
    assert bits(watched.result) == bits(bare)
    assert rule in watched.rules, watched.result
    assert {finding.action for finding in watched.findings} == {"warn"}

    run = guarded(action, rules=rules)
    matching = [finding for finding in run.findings if (finding.rule, finding.action) == (rule, expected_action)]
    assert matching, (run.findings, run.result)
    assert all(phrase in matching[0].message for phrase in phrases), matching[0].message
    if expected_action == "raise":
        assert run.result.is_a(rlguard.GuardError, matching[0].message), run.result
    elif isinstance(run.result, Crash) and not isinstance(bare, Crash):
        raise run.result.error
    if {finding.action for finding in run.findings} == {"warn"}:
        assert bits(run.result) == bits(bare)
    PROVED.add(rule)
    return Proof(bare, run.result, matching[0], run.findings, run.messages)


def _assert_datasets_rows_are_saved(findings, logs):
    lines = [json.loads(line) for path in logs.glob("evidence/*") for line in path.read_bytes().splitlines()]
    saved = {(each["rule"], each["source_row"]) for each in lines if each["text"]}
    named = {
        (each.rule, row) for each in findings if "dataset_size" in each.details for row in each.details.get("rows", ())
    }
    assert named <= saved, (findings, lines)


def untouched(action, *, allow=(), quiet=False, modes=("fix",)):
    """With every guard on, the same bits and not a word. With `quiet`, the allowed findings are not printed."""
    bare = action()
    for mode in modes:
        run = guarded(action, mode)
        assert set(run.rules) <= set(allow), run.findings
        assert all(text.startswith("rlguard[") for text in run.printed), run.printed
        assert not (quiet and run.printed), run.printed
        assert bits(run.result) == bits(bare), run.result
        assert run.calls
    return bare


def untouched_in_every_mode(action, **options):
    return untouched(action, **options, modes=("warn", "fix"))


def summary(action, mode=None):
    """What `rlguard run` would print at the end."""
    folder = Path(tempfile.mkdtemp(dir=SCRATCH.name))
    rlguard.install(mode, log_dir=folder)
    try:
        outcome(action)
    finally:
        rlguard.uninstall()
    return _summary.as_text(_records.merge(_records.files_in(folder)), messages=False)


def curves_in(logs):
    """Return the last training's curves, each by step."""
    course = _records.merge(_records.files_in(logs)).trainings.courses()[-1]
    return {name: {point.first: point.mean for point in points} for name, points in course.curves.items()}


def fixed_upstream(action, what, **options):
    FIXED_UPSTREAM.add(what)
    return untouched(action, **options)


def assert_every_guard_attaches(package, *further_excuses):
    (framework,) = [each for each in doctor.survey() if each["name"] == package]
    rlguard.uninstall()
    GUARD_STATES.update({guard["target"]: guard["state"] for guard in framework["guards"]})
    excuses = (
        "not in this release",
        "the same function",
        "its module does not import here (ModuleNotFoundError: No module named 'deepspeed'",
        "its module does not import here (ModuleNotFoundError: No module named 'peft'",
        *further_excuses,
    )
    unexplained = [
        each for each in framework["guards"] if each["state"] != "active" and not each["reason"].startswith(excuses)
    ]
    assert framework["installed"]
    assert not unexplained, unexplained


def python(*arguments, variables=None, timeout=400, bugs=False, launcher=(), folder=ROOT):
    """With `bugs`, a guard is expected to stand down."""
    command = [*launcher, sys.executable, *map(str, arguments)]
    variables = os.environ | {name: str(value) for name, value in (variables or {}).items()}
    done = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True, timeout=timeout)
    assert ("stands down" in done.stderr) == bugs, done.stderr
    assert "cannot guard" not in done.stderr, done.stderr
    return done


def free_port():
    with contextlib.closing(socket.socket()) as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
