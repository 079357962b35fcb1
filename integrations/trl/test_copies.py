"""Trainers whose class copies TRL's source, as Unsloth's do, and trainers that rlguard cannot watch."""

import importlib.util
import inspect
import json
import math
import sys

import pytest
import transformers

import rlguard
from integrations import proof
from integrations.proof import untouched_in_every_mode
from integrations.trl import rig
from integrations.trl.rig import LONG, PROMPTS, VERSION, pair
from rlguard import cli

PAIRS = [pair(rejected=" left"), pair(), pair("Which door?")]
FOUR = {"per_device_train_batch_size": 4, "num_generations": 4}


@pytest.fixture
def copy_of(tmp_path, monkeypatch):
    """The class's source goes into a module of its own, under another name, with a thin subclass in front."""

    def copy(name, *edits):
        original = rig.classes(name)[0]
        source = inspect.getsource(original).replace(f"class {name}Trainer", f"class _Copied{name}Trainer", 1)
        for old, new in edits:
            assert old in source
            source = source.replace(old, new)
        names = ", ".join(each for each in vars(sys.modules[original.__module__]) if not each.startswith("__"))
        path = tmp_path / f"copy{len(list(tmp_path.glob('*.py')))}.py"
        path.write_text(f"from {original.__module__} import {names}\n{source}\nclass Copy(_Copied{name}Trainer): pass")
        spec = importlib.util.spec_from_file_location(path.stem, path)
        module = importlib.util.module_from_spec(spec)
        monkeypatch.setitem(sys.modules, path.stem, module)
        spec.loader.exec_module(module)
        return module.Copy

    return copy


def report_of(action, folder, capsys):
    rlguard.install(log_dir=folder)
    action()
    rlguard.uninstall()
    capsys.readouterr()
    assert cli.main(["report", str(folder), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize(
    ("name", "rows", "options"),
    [
        ("GRPO", PROMPTS, {"given": {"reward_funcs": rig.returning([math.inf, 0.0, 1.0, 2.0])}, **FOUR}),
        ("GRPO", PROMPTS, {"given": {"reward_funcs": rig.returning([1.0])}, **FOUR}),
        ("GRPO", PROMPTS, {"given": {"reward_funcs": rig.constant}, "max_steps": 10}),
        ("GRPO", PROMPTS[:1], {"given": {"reward_funcs": rig.alternating}, "per_device_train_batch_size": 4}),
        ("DPO", PAIRS, {}),
        ("SFT", [rig.row_for("SFT", LONG), rig.row_for("SFT")], {"max_length": 16}),
        ("Reward", [rig.row_for("Reward", LONG), rig.row_for("Reward")], {"max_length": 16}),
    ],
)
def test_a_copy_gets_the_findings_of_trls_class(copy_of, name, rows, options):
    stock = proof.guarded(rig.training(name, rows, **options))
    copied = proof.guarded(lambda: rig.training(name, rows, cls=copy_of(name), **options)())
    assert stock.findings
    assert copied.printed == stock.printed
    assert proof.bits(copied.result) == proof.bits(stock.result)


def test_a_copy_that_was_made_before_install(copy_of):
    assert proof.guarded(rig.training("DPO", PAIRS, cls=copy_of("DPO"), **rig.ONE_EPOCH)).result.rows == 2


def test_a_healthy_copy_is_untouched(copy_of):
    untouched_in_every_mode(rig.training("GRPO", PROMPTS, given={"reward_funcs": rig.alternating}, cls=copy_of("GRPO")))


def test_a_copy_with_an_edited_loss_keeps_its_pairs(copy_of):
    edited = copy_of("DPO", ("F.logsigmoid(", "F.softplus("))
    assert untouched_in_every_mode(rig.training("DPO", PAIRS, cls=edited), allow=["identical-pair"]).rows == 3


def test_a_copy_that_the_guards_do_not_fit_is_named(copy_of, tmp_path, capsys):
    def action():
        edited = copy_of("GRPO", ("all_process_advantages", "everyones"))
        return rig.training("GRPO", PROMPTS, given={"reward_funcs": rig.alternating}, cls=edited)()

    (line,) = proof.guarded(action).printed
    assert ".Copy is only partly guarded" in line and "\n" not in line
    assert report_of(action, tmp_path / "logs", capsys)["verdict"] == "partly-guarded"


def test_a_trl_trainer_without_guards_is_named(tmp_path, capsys):
    if VERSION >= (1, 20):
        name, rows = "Distillation", [{"prompt": proof.chat("Hi")}] * 4
        teacher = rig.load()
        teacher.model.norm.weight.data *= 2
        options = {"given": {"teacher_model": teacher}, "max_completion_length": 2}
    else:
        name, rows, options = "PRM", [{"prompt": "Which way?", "completions": [" left"], "labels": [False]}] * 2, {}
        options["model"] = lambda: transformers.AutoModelForTokenClassification.from_pretrained(
            proof.model_folder(), num_labels=2
        )
    report = report_of(rig.training(name, rows, **options), tmp_path, capsys)
    assert report["verdict"] == "partly-guarded"
    assert [each.rpartition(".")[2] for each in report["unwatched_trainers"]] == [f"{name}Trainer"]
