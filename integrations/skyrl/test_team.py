"""Own rules, max_loss, the dashboard and evidence."""

import math

import rlguard
from integrations import proof, team
from integrations.skyrl import rig


def test_the_documented_rules_hold_and_change_nothing():
    action = rig.training({"policy__optimizer_config__lr": 1e-3})
    batches, logs = team.run(action)
    assert proof.bits(batches) == proof.bits(action())
    assert {each["rule"] for each in team.report_of(logs)["rules"]} == set(team.EXAMPLES) - {"acme/spike"}
    rows = team.evidence(logs, "acme/short-answers")
    assert [(row["step"], row["reward"]) for row in rows] == [
        (step, reward) for step in (1, 2) for reward in (0, 1) * 2
    ]
    assert all(f"Door {row['source_row']}?" in row["prompt"] and row["text"].endswith("<|im_end|>") for row in rows)


def test_max_loss_stops_the_run_before_a_model_is_built():
    def build():
        return rig.build(rig.config(), rows=8, long=[1, 5], evals=(4, [0, 1, 2]))

    stop, logs = team.run(build, max_loss="20%")
    assert stop.is_a(rlguard.GuardError, "2 of 8 training rows") and stop.error.rule == "dropped-rows"
    saved = team.evidence(logs, "dropped-rows")
    assert [row["source_row"] for row in saved] == [1, 5, 0, 1, 2] and all("word word" in row["text"] for row in saved)
    assert len(team.run(lambda: rig.finish(build()), max_loss="25%")[0]) == 3


def test_counts_reach_tensorboard_and_a_healthy_run_has_none(monkeypatch):
    def logged(**options):
        monkeypatch.setenv("TENSORBOARD_DIR", str(folder := team.new_folder()))
        trainer = rig.build(rig.config(), **options)
        trainer.tracker = rig.module("utils.tracking").Tracking("project", "run", "tensorboard", trainer.cfg)
        rig.finish(trainer)
        trainer.tracker = None  # it closes its log when it goes
        return team.scalars(folder)

    scalars, _ = team.run(lambda: logged(score=lambda row, attempt: math.nan if attempt else 1.0), plugins=None)
    assert scalars == {"rlguard/non-finite-reward": {1: 1, 2: 2}}
    assert team.run(logged, plugins=None)[0] == {}
