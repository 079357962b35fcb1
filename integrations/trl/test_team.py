"""Own rules, max_loss, the dashboard and evidence."""

import math

import pytest
from datasets import Dataset

import rlguard
from integrations import proof, team
from integrations.trl import rig
from integrations.trl.rig import LONG, PROMPTS, VERSION, pair

TEXTS = [{"text": f"Door {number}"} for number in range(8)]


@pytest.mark.parametrize("name", rig.GROUP_TRAINERS)
def test_the_documented_rules_hold_and_change_nothing(name):
    action = rig.scored(name, [0.0, 1.0, 2.0, 3.0], max_steps=2)
    run, logs = team.run(action)
    assert proof.bits(run) == proof.bits(action())
    report = team.report_of(logs)
    assert set(team.EXAMPLES) <= set(report["own_rules"])
    assert {each["rule"]: each["count"] for each in report["rules"]} == {
        "acme/high-rate": 1,
        "acme/short-answers": 2,
        "acme/system-prompt": 2,
    }
    rows = team.evidence(logs, "acme/short-answers")
    assert [(row["step"], row["reward"]) for row in rows] == [(step, reward) for step in (1, 2) for reward in range(4)]
    assert all(row["prompt"] == PROMPTS[row["source_row"]]["prompt"] and row["text"] for row in rows)


def test_a_rule_gets_every_step_and_can_stop_the_run():
    stop, logs = team.run(
        rig.training(
            "SFT", TEXTS, model=rig.spoiled(15, by=1e9), max_steps=20, warmup_steps=2, lr_scheduler_type="linear"
        )
    )
    assert stop.is_a(rlguard.GuardError, "step 15") and stop.error.rule == "acme/spike"
    assert [each["number"] for each in team.events(logs, "Step")] == list(range(1, 15))
    assert [each["lr"] for each in team.events(logs, "Setup")] == [1e-2]


LOSSY = [pair(), pair("Twin?", rejected=" left"), pair(), pair("Twin?", rejected=" left"), *[pair()] * 6]


def test_max_loss_stops_the_run_before_its_first_step():
    def train(limit, rows=LOSSY, **options):
        rlguard.install(max_loss=limit)
        trainer = rig.build("DPO", rows, **options)
        return proof.outcome(trainer.train), trainer.state.global_step

    stop, steps = train("10%")
    assert steps == 0 and stop.is_a(rlguard.GuardError, "2 of 10 training rows") and stop.error.rule == "identical-pair"
    assert train("20%")[1] == 2
    assert train("0%", [pair()] * 4, given={"eval_dataset": Dataset.from_list(LOSSY)})[1] == 2


def test_pairs_that_are_put_back_are_not_lost():
    rlguard.install(max_loss="0%")
    trainer = rig.build("DPO", LOSSY)
    stock = trainer.data_collator
    trainer.data_collator = lambda rows: stock(rows)
    assert rig.finish(trainer).rows == 10


def test_counts_reach_tensorboard_and_the_history_and_a_healthy_run_has_none():
    def logged(rows, **options):
        trainer = rig.build("DPO", rows, report_to="tensorboard", max_steps=3, **options)
        trainer.train()
        history = [
            {key: value for key, value in each.items() if "rlguard" in key} for each in trainer.state.log_history
        ]
        return history, team.scalars(trainer.args.output_dir)

    rlguard.install()
    history, scalars = logged(LOSSY, model=rig.spoiled(2))
    both = {"rlguard/identical-pair": 1, "rlguard/non-finite-step": 1}
    assert history == [{"rlguard/identical-pair": 1}, both, both, both]
    assert scalars == {
        "train/rlguard/identical-pair": {1: 1, 2: 1, 3: 1},
        "train/rlguard/non-finite-step": {2: 1, 3: 1},
    }
    assert logged([pair()] * 4) == ([{}] * 4, {})


def test_evidence_holds_the_users_own_rows():
    rows = [pair(f"Long {LONG}"), *LOSSY]
    held_out = {"eval_dataset": Dataset.from_list([pair(), pair("Held?", rejected=" left")])}
    _, logs = team.run(rig.training("DPO", rows, given=held_out, max_length=32), plugins=None)
    saved = team.evidence(logs, "identical-pair")
    twin = "prompt: Twin?\nchosen:  left\nrejected:  left"
    assert [(row["source_row"], row["text"]) for row in saved if "Long" not in row["text"]] == [
        (2, twin),
        (4, twin),
        (1, twin.replace("Twin", "Held")),
    ]


def test_evidence_decodes_rows_that_came_as_ids():
    ids = proof.tokenizer()("Door one")["input_ids"]
    rows = [{"input_ids": ids, "completion_mask": [int(number != 2)] * len(ids)} for number in range(4)]
    _, logs = team.run(rig.training("SFT", rows, completion_only_loss=True), plugins=None)
    (rule,) = {"no-loss-tokens", "dropped-rows"} & {each["rule"] for each in team.report_of(logs)["rules"]}
    (row,) = team.evidence(logs, rule)
    assert row["source_row"] == 2 and row["text"].startswith("input_ids: Door one\n")


def test_evidence_of_a_repaired_reward_shows_it_as_it_was():
    _, logs = team.run(rig.scored("GRPO", [1.0, math.inf, 0.0, 2.0]), plugins=None)
    (row,) = team.evidence(logs, "non-finite-reward")
    assert (row["step"], row["reward"], row["non_finite_reward"], row["rewards_by_function"]) == (
        1,
        None,
        "inf",
        {"score": None},
    )
    assert row["prompt"] == PROMPTS[row["source_row"]]["prompt"] and row["text"]


@proof.needs(VERSION >= (0, 23), "reward functions in Online DPO")
def test_evidence_of_online_dpos_rollouts():
    _, logs = team.run(rig.training("OnlineDPO", PROMPTS, given={"reward_funcs": rig.alternating}))
    assert all(row["text"] for row in team.evidence(logs, "acme/short-answers"))
