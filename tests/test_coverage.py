"""A part of a run is watched only if a check has run on its data."""

import json

import pytest

import rlguard
from rlguard.cli import _records, _summary
from rlguard.core.channel import Channel
from rlguard.core.run import Run
from rlguard.events import Dataset, EarlyRollouts, Rollouts, Step, Tokens, Weights
from rlguard.patch import registry

STEP, SCORED = Step(gradient_norm=1.0), Rollouts(rewards=[0.0, 1.0], groups=[0, 0])


@pytest.fixture
def verdict(tmp_path):
    """Switch rlguard on, and give the verdict with the parts that are named as unwatched."""
    rlguard.install(log_dir=tmp_path / "logs")

    def read():
        rlguard.uninstall()
        job = _records.merge(_records.files_in(tmp_path / "logs"))
        read.text, read.json = _summary.as_text(job, messages=False), json.loads(json.dumps(_summary.as_json(job)))
        return job.verdict, sorted(part for each in read.json["unwatched"] for part in each["parts"])

    return read


def run(parts, *events, local=True):
    begun = Run(Channel())
    begun.coverage.expect("Trainer", dict.fromkeys(parts.split(), "a reason"), in_this_process=local)
    for event in events:
        begun.emit(event, "a test")
    return begun


@pytest.mark.parametrize(
    ("parts", "event", "is_earned"),
    [
        ("steps", STEP, True),
        ("steps", Step(number=1), False),
        ("steps", Weights(finite=True, moved=True), False),
        ("rewards", SCORED, True),
        ("rewards", Rollouts(lengths=[3]), False),
        ("rewards", EarlyRollouts(rewards=[1.0], groups=[0], training=False), False),
        ("batches", Tokens(loss_mask=[[True]]), True),
        ("generation", Tokens(loss_mask=[[True]]), False),
        ("generation", Tokens(loss_mask=[[True]], teaches="rollouts"), True),
        ("datasets", Dataset(length=3, dropped={}), True),
        ("datasets", Dataset(length=3), False),
        ("datasets", Dataset(label="eval set", length=3, dropped={}), False),
    ],
)
def test_what_earns_a_part(verdict, parts, event, is_earned):
    run(parts, event)
    assert verdict() == (("clean", []) if is_earned else ("partly-guarded", [parts]))
    assert (parts in verdict.json["watched"]) == is_earned
    assert (f"Trainer: a reason (not watched: {parts})" in verdict.text) != is_earned


def test_a_part_whose_rules_are_all_off_is_not_watched(verdict):
    rlguard.install(rules="non-finite-step=off")
    run("steps rewards", STEP, SCORED)
    assert verdict() == ("partly-guarded", ["steps"])


def test_a_check_that_has_failed_earns_nothing(verdict, contained):
    run("steps", Step(gradient_norm=lambda: 1 / 0))
    assert verdict() == ("partly-guarded", ["steps"]) and contained.pop()


@pytest.mark.parametrize("local", [True, False])
def test_one_trainer_does_not_vouch_for_the_next(verdict, local):
    run("steps", STEP), run("steps", local=local)
    assert verdict() == ("partly-guarded", ["steps"])


def test_a_worker_checks_for_its_driver(verdict):
    run("steps rewards", SCORED, local=False), run("", STEP)
    assert verdict() == ("clean", [])


def test_checks_without_any_run_are_not_clean(verdict, toyrl):
    from toyrl.loop import Trainer

    Trainer().step([0.0, 1.0])
    assert verdict() == ("partly-guarded", ["steps"]) and "no trainer that rlguard knows" in verdict.text


def test_what_is_known_to_be_out_of_sight_stands_once_and_whatever_else_is_checked(verdict, capsys):
    begun = Run(Channel())
    begun.coverage.expect("builtins.int", {"rewards": "unseen", "steps": "unseen"}, in_this_process=True)
    begun.coverage.cannot_watch(int, "it is odd", "rewards", "steps")
    begun.emit(STEP, "a test")
    assert verdict() == ("partly-guarded", ["rewards", "steps"]) and "unseen" not in verdict.text
    assert capsys.readouterr().err.count("it is odd") == 1


def test_a_new_folder_hears_of_the_checks_again(verdict, tmp_path):
    rlguard.install(log_dir=tmp_path / "first")
    begun = run("steps", STEP)
    rlguard.install(log_dir=tmp_path / "logs")
    begun.coverage.expect("Trainer", {"steps": "unseen"}, in_this_process=True)
    begun.emit(STEP, "a test")
    assert verdict() == ("clean", [])


def deleted(trainer):
    del trainer.step
    return trainer


def replaced(trainer):
    trainer.step = lambda self, rewards: rewards
    return trainer


def mixed_in(trainer):
    return type("Mixed", (type("Scoring", (), {"step": lambda self, rewards: rewards}), trainer), {})


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (deleted, "Trainer.step has been deleted"),
        (replaced, "Trainer.step has been replaced"),
        (mixed_in, "it takes step from Scoring"),
    ],
)
def test_the_summary_names_a_method_that_is_out_of_reach(verdict, toyrl, set_hooks, change, reason):
    from toyrl import core, loop

    trainer = change(loop.Trainer)()
    totals = [each for each in registry.bindings_of("toyrl") if each.target.module == "toyrl.core"]
    set_hooks(totals, lambda call: call.begins(trainer, "rewards", in_this_process=True))
    core.total([1])
    assert verdict() == ("partly-guarded", ["rewards"]) and reason in verdict.text
