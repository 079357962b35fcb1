"""A real run that learns, and later loses it or gives it up for another reward."""

import tempfile
from pathlib import Path
from typing import NamedTuple

import pytest

from integrations import proof
from integrations.proof import prove, untouched
from integrations.trl import doors, rig


class Trained(NamedTuple):
    run: rig.Run
    kept: list
    logs: list


def training(*rewards, **settings):
    def action():
        trainer = doors.trainer(*rewards, **settings)
        run = rig.finish(trainer)
        keys = ("reward", "completions/mean_length", "learning_rate")
        logs = [[entry[key] for key in keys] for entry in trainer.state.log_history if "reward" in entry]
        return Trained(run, sorted(path.name for path in Path(trainer.args.output_dir).glob("checkpoint-*")), logs)

    return action


ROTATING = {"save_strategy": "steps", "save_steps": 10, "save_total_limit": 2, "max_steps": 40}


@pytest.mark.parametrize("name", [rig.GROUP_TRAINERS[0], *proof.long_tail(*rig.GROUP_TRAINERS[1:])])
def test_a_collapse_keeps_the_last_good_checkpoint(name):
    action = training(doors.right, name=name, falls_at=23, **ROTATING)
    shown = prove(action, "collapse", "fix", "the learning rate from 0.002 to 0.6", "spares checkpoint-20")
    assert shown.bare.kept == ["checkpoint-30", "checkpoint-40"] and shown.bare.logs[-1][0] == 0
    assert shown.result.kept == ["checkpoint-20", *shown.bare.kept] and shown.finding.details["began"] in (24, 25)
    assert proof.bits(shown.result.run) == proof.bits(shown.bare.run) and shown.messages == ["collapse"]


def test_a_reward_that_wins_over_the_right_answer():
    action = training(doors.right, doors.wordy, learning_rate=4e-4, max_steps=70)
    shown = prove(action, "reward-conflict", "warn", "'right' has fallen", "'wordy' has risen")
    assert shown.bare.logs[-1][0] > shown.bare.logs[0][0]


@pytest.mark.long_tail
def test_a_task_that_is_mastered_is_quiet():
    trained = untouched(training(doors.right, **ROTATING | {"max_steps": 80}), allow=["no-signal"], quiet=True)
    assert trained.logs[-1][0] > 0.9


def test_the_curves_are_what_the_trainer_logs():
    logs = tempfile.mkdtemp(dir=proof.SCRATCH.name)
    run = proof.guarded(training(doors.right, max_steps=12, lr_scheduler_type="linear"), log_dir=logs).result
    curves = proof.curves_in(logs)
    for name, logged in zip(("reward", "length", "learning rate"), zip(*run.logs, strict=True), strict=True):
        assert curves[name] == pytest.approx(dict(enumerate(logged, 1)), rel=1e-3), name
    assert all(list(curves[name]) == list(range(1, 13)) for name in ("loss", "gradient norm", "step time"))
