"""verl's real command, on Ray. A job takes a minute or two, so each holds several cases.

`make test` runs three jobs of the default trainer: one unguarded, one healthy, and one with faults.
"""

import functools
import re

import pytest

from integrations import checking, proof, team, unstable
from integrations.proof import needs
from integrations.verl import rig
from integrations.verl.main_ppo import command
from integrations.verl.rig import VERSION

pytestmark = [pytest.mark.processes, needs(VERSION >= (0, 9), "platform registry, through which a CPU stands in")]

TRAINERS = {"V1": {}, "older": {"trainer.use_v1": False}}
NO_VALIDATION = {"trainer.val_before_train": False}
FILTERED = NO_VALIDATION | {"algorithm.filter_groups.enable": True, "algorithm.filter_groups.metric": "acc"}
TWO_RANKS = {"trainer.n_gpus_per_node": 2, "actor_rollout_ref.rollout.tensor_model_parallel_size": 2}
HEALTHY = ["none", "none"]
LEARNING = ("actor/grad_norm", "actor/pg_loss", "actor/entropy", "critic/score/mean", "critic/advantages/max")


long_tail = pytest.mark.long_tail
SHARED_PATH = [
    "validate_config",
    "RLHFDataset.__init__",
    "RLHFDataset.__getitem__",
    "collate_fn",
    "AgentLoopBase._cap_text_prompt_length",
    "AgentLoopWorker._run_agent_loop",
    "RewardLoopWorker.compute_score",
    "process_validation_metrics",
    "calculate_debug_metrics",
    "compute_advantage",
    "BaseEngine.forward_backward_batch",
    "BaseEngine.optimizer_step",
    "NaiveRewardManager.run_single",
    "compute_data_metrics",
    "compute_timing_metrics",
]
DEFAULT_PATHS = {
    "V1": [
        "PPOTrainer._init_dataloader",
        "AgentLoopOutput.as_dict",
        "ReplayBuffer.sample",
        "ReplayBuffer._sync_metadata_from_transfer_queue",
        "PPOTrainer._compute_advantage",
        "ReplayBuffer._evict_terminal_groups",
    ],
    "older": [
        "RayPPOTrainer._create_dataloader",
        "AgentLoopWorker._postprocess",
        "DataProto.concat",
        "DataProto.from_dict",
        "union_numpy_dict",
    ],
}


@functools.cache
def unguarded(trainer):
    """Each trainer goes on through these faults, and dies on the last."""
    faults = ["one error", "one empty", "one None"] if trainer == "V1" else ["one empty"]
    job = command.run([*HEALTHY, "one NaN", *faults], guarded=False, settings=TRAINERS[trainer])
    assert (job.done.returncode, max(job.result)) == (1, 2 + len(faults)), job.output
    return job


def assert_healthy_steps_match(job, trainer):
    """Up to rounding: the order of a batch's rows, and so of every sum, depends on timing in any two runs."""
    for step in (1, 2):
        bare, guarded = ({name: each.result[step][name] for name in LEARNING} for each in (unguarded(trainer), job))
        assert bare["actor/grad_norm"] > 0
        assert guarded == pytest.approx(bare, rel=1e-4, abs=1e-6)


def assert_nan_in_step_3_is_repaired(job, trainer):
    assert unguarded(trainer).result[3]["actor/grad_norm"] is None
    assert job.result[3]["actor/grad_norm"] > 0
    assert job.result[3]["critic/score/mean"] > 0 and job.result[3]["critic/rewards/mean"] > 0
    message = job.messages("non-finite-reward")[-1]
    assert "1 of 16 rewards" in message and "gave 1 group (4 rows) no advantage" in message
    assert re.search(r"step 3; batch row \d+; dataset row 9 ", message), message


def assert_a_teams_set_up_holds(job):
    """Its rules run in the trainer and in the workers."""
    team.assert_fields_are_as_documented(job.logs, "verl", "RL")
    assert set(team.EXAMPLES) <= set(job.report["own_rules"])
    assert [each["lr"] for each in team.events(job.logs, "Setup")] == [1e-3]
    assert all("absolute_gap" in each["has"] for each in team.events(job.logs, "Step"))
    row = team.evidence(job.logs, "non-finite-reward")[-1]
    assert (row["step"], row["source_row"], row["non_finite_reward"]) == (3, 9, "nan")
    assert "Door 9?" in row["prompt"] and row["text"]
    assert job.result[3]["rlguard/non-finite-reward"] == job.result[2].get("rlguard/non-finite-reward", 0) + 1


@pytest.mark.parametrize("trainer", ["V1", pytest.param("older", marks=long_tail)])
def test_a_healthy_run_is_quiet_and_its_guards_were_called(trainer):
    job = command.run(HEALTHY, guarded=True, settings=TRAINERS[trainer])
    job.assert_healthy(f"main_ppo, {trainer}", SHARED_PATH + DEFAULT_PATHS[trainer])
    assert_healthy_steps_match(job, trainer)
    assert not [name for metrics in job.result.values() for name in metrics if "rlguard" in name]
    assert "weights finite; 0 of 2 steps skipped; weights moved (the policy)" in job.report["verified"]
    assert "the engine matched the trainer (the policy, in this job's first 2 checks)" in job.report["verified"]


def test_faults_that_v1_survives_and_a_none_that_stops_it():
    faults = [*HEALTHY, "one NaN", "one error", "one timeout", "one empty", "long", "one None", "none"]
    variables = team.variables() | {"RLGUARD_TEST_SCRAMBLED": 6, unstable.VARIABLE: "0:21"}
    job = command.run(faults, guarded=True, validation="one NaN", variables=variables)
    assert_a_teams_set_up_holds(job)
    failed = team.evidence(job.logs, "failed-rollout")
    assert [(row["step"], f"Door {row['source_row']}?" in row["prompt"]) for row in failed] == [(4, True), (5, True)]
    for rule, prompt in (("malformed-reward", "Door 29?"), ("cut-text", "Door 25?"), ("empty-response", "Door 21?")):
        assert all(prompt in f"{row['prompt']} {row['text']}" for row in team.evidence(job.logs, rule)), rule
    assert_healthy_steps_match(job, "V1")
    assert_nan_in_step_3_is_repaired(job, "V1")
    assert "1 of 4 rewards" in job.messages("non-finite-reward")[0] and "step 0" in job.messages("non-finite-reward")[0]

    error, timeout, empty = job.findings("failed-rollout")
    assert re.search(
        r"1 of 16 samples.*step 4; dataset row 13 .*KeyError at reward.py:\d+ in compute_score",
        error["first"]["message"],
        re.S,
    )
    assert "TimeoutError in compute_score of reward.py" in timeout["first"]["message"]
    assert empty["routine"] and [each["action"] for each in job.findings("empty-response")] == ["warn"]
    (long,) = job.messages("cut-text")
    assert "1 of 36 prompts" in long and "row 25" in long and "cuts off their start" in long
    assert [(each["action"], each["count"]) for each in job.findings("non-finite-step")] == [("warn", 1)]
    assert [step for step in range(1, 8) if job.result[step]["actor/grad_norm"] is None] == [6]
    assert list(proof.curves_in(job.logs)["skipped"]) == [6]
    (mismatch,) = job.messages("policy-mismatch")
    assert "step 7" in mismatch and "weight sync" in mismatch

    job.assert_stopped_by("malformed-reward", "None")
    assert max(job.result) == 7 and len(job.rules) == 7
    proof.PROVED.update(job.rules)


@long_tail
def test_v1_stops_if_a_whole_step_fails():
    job = command.run(["none", "error everywhere", "none"], guarded=True, settings=NO_VALIDATION)
    job.assert_stopped_by("failed-rollout", "16 of 16 samples", "step 2", "(16 times)")
    assert max(job.result) == 1


@long_tail
def test_v1_stops_after_five_steps_of_nan():
    job = command.run(["NaN everywhere"] * 6, guarded=True, settings=NO_VALIDATION)
    job.assert_stopped_by("non-finite-reward", "5 steps in a row")
    assert max(job.result) == 4


@long_tail
def test_a_rule_set_to_raise_stops_v1_with_failed_rollout_off():
    job = command.run(
        ["one empty", "none"], guarded=True, rules="empty-response=raise,failed-rollout=off", settings=NO_VALIDATION
    )
    job.assert_stopped_by("empty-response")
    assert not job.result


@long_tail
def test_v1_replaces_failed_groups_until_all_fail():
    refill = NO_VALIDATION | {"trainer.v1.sampler.sync_refill_failed_groups": True}
    job = command.run(
        ["one error", "error everywhere", "none"], guarded=True, settings=refill | {"trainer.total_training_steps": 1}
    )
    assert job.done.returncode == 0 and [each["action"] for each in job.findings("failed-rollout")] == ["warn"]
    job = command.run(["error everywhere"], guarded=True, settings=refill)
    job.assert_stopped_by("failed-rollout", "would replace them without end", "KeyError at reward.py")


@long_tail
def test_a_reward_manager_that_turns_errors_into_zeros():
    settings = NO_VALIDATION | {"reward.reward_manager.name": "rate_limited"}
    job = command.run(["one error", "error everywhere", "error everywhere"], guarded=True, settings=settings)
    assert {each["action"] for each in job.findings("failed-rollout")} == {"warn"}, job.output
    assert "KeyError at reward.py" in job.messages("failed-rollout")[0]
    assert job.done.returncode == 0 and max(job.result) == 3
    job = command.run(["error everywhere"] * 2, guarded=True, settings=settings)
    job.assert_stopped_by("failed-rollout", "a whole step's worth")


@long_tail
def test_rows_without_the_columns_that_the_reward_manager_reads():
    rows = rig.parquet([{"prompt": proof.chat("Door?"), "extra_info": {"index": row}} for row in range(4)])
    job = command.run(["none"], guarded=True, settings=NO_VALIDATION | {"data.train_files": rows})
    job.assert_stopped_by("failed-rollout", "no column 'data_source' and no column 'reward_model'", "give every row")
    assert "mend the code" not in job.output


@long_tail
def test_a_scrambled_engine_and_gradients_that_stay_nan():
    """A step has four backward passes."""
    variables = {"RLGUARD_TEST_SCRAMBLED": 1, unstable.VARIABLE: "0:" + ",".join(map(str, range(9, 40, 4)))}
    variables["TENSORBOARD_DIR"] = board = team.new_folder()
    variables["RLGUARD_PLUGINS"] = "no_such_plugin"
    settings = NO_VALIDATION | {"trainer.logger": "[file,tensorboard]"}
    job = command.run(["none"] * 8, guarded=True, settings=settings, variables=variables)
    assert job.done.stderr.count("cannot load the plug-in no_such_plugin") == 1
    # The steps are skipped in a worker, and the metrics logged by the trainer.
    assert team.scalars(board)["rlguard/non-finite-step"] == {3: 1, 4: 2, 5: 3, 6: 4}
    (mismatch,) = job.messages("policy-mismatch")
    assert "step 2" in mismatch and "weight sync" in mismatch
    assert [(each["action"], each["count"]) for each in job.findings("non-finite-step")] == [("warn", 4), ("raise", 1)]
    job.assert_stopped_by("non-finite-step", "policy's gradient", "5 steps in a row")
    assert max(job.result) == 6
    proof.PROVED.add("policy-mismatch")


@long_tail
@pytest.mark.parametrize("trainer", TRAINERS)
def test_an_extra_key_with_no_score_and_a_learning_rate_of_0(trainer):
    settings = TRAINERS[trainer] | NO_VALIDATION | {"actor_rollout_ref.actor.optim.lr": 0}
    job = command.run(["no format everywhere"] * 10, guarded=True, settings=settings)
    assert sorted(job.rules) == ["dead-reward", "frozen-weights"], job.output
    assert "the extra key 'format' has not given one score" in job.messages("dead-reward")[0]
    assert list(proof.curves_in(job.logs)["reward/acc"]) == list(range(1, 11))
    proof.PROVED.update(job.rules)


@long_tail
def test_v1_gives_the_cause_of_no_signal_and_its_worker_holds_back():
    settings = NO_VALIDATION | {"actor_rollout_ref.actor.optim.weight_decay": 0}
    job = command.run(["0 everywhere"] * 10, guarded=True, settings=settings)
    assert (
        "the same reward, 0" in job.messages("no-signal")[0]
        and "the same reward, 0" in job.messages("frozen-weights")[0]
    )
    assert re.findall(r"rlguard\[(.*?)\]", job.output) == ["no-signal"]


@long_tail
def test_a_filter_that_never_fills_a_batch():
    job = command.run(["0 everywhere"], guarded=True, settings=FILTERED)
    assert [each["action"] for each in job.findings("no-signal")] == ["warn", "raise"]
    job.assert_stopped_by("no-signal", "sampling has no end", "got the same 'acc': 0")


@long_tail
def test_a_filter_that_discards_half_is_left_alone():
    job = command.run(["0 everywhere", "none"] * 6, guarded=True, settings=FILTERED)
    assert job.done.returncode == 0 and job.report["verdict"] == "clean" and max(job.result) == 12


@long_tail
def test_faults_under_the_older_trainer():
    job = command.run(
        [*HEALTHY, "one NaN", "one empty", "none"], guarded=True, settings=TRAINERS["older"], variables=team.variables()
    )
    assert_a_teams_set_up_holds(job)
    assert ["Door 13?" in row["prompt"] for row in team.evidence(job.logs, "empty-response")] == [True]
    assert_healthy_steps_match(job, "older")
    assert_nan_in_step_3_is_repaired(job, "older")
    job.assert_stopped_by("empty-response", "1 of 16 responses")
    assert max(job.result) == 3 and job.rules == ["non-finite-reward", "empty-response"]


@long_tail
def test_a_none_stops_the_older_trainer():
    job = command.run(["one None"], guarded=True, settings=TRAINERS["older"] | NO_VALIDATION)
    job.assert_stopped_by("malformed-reward")


UNEVEN = {
    # All 16 responses would fit on one rank.
    "micro-batch": (
        TWO_RANKS | {"actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu": 16},
        "must be divisible by force_group_size",
    ),
    "log-probs": (
        {"actor_rollout_ref.rollout.log_prob_micro_batch_size_per_gpu": 3},
        "must be divisible by force_group_size",
    ),
    "workers": (TRAINERS["older"] | {"actor_rollout_ref.rollout.agent.num_workers": 3}, "only support equal chunk"),
    "mini-batch": (TRAINERS["older"] | {"actor_rollout_ref.actor.ppo_mini_batch_size": 3}, "16 % 12 != 0"),
}


@pytest.mark.parametrize("case", ["micro-batch", *(pytest.param(case, marks=long_tail) for case in list(UNEVEN)[1:])])
def test_sizes_that_do_not_divide_stop_the_command_before_ray_starts(case):
    job = command.run(["none"], guarded=True, settings=UNEVEN[case][0])
    job.assert_stopped_by("batch-stride")
    assert job.report["processes"] == 1


@long_tail
@pytest.mark.parametrize("case", UNEVEN)
def test_unguarded_those_sizes_fail_a_bare_assertion(case):
    settings, assertion = UNEVEN[case]
    job = command.run(["none"], guarded=False, settings=settings | NO_VALIDATION)
    assert job.done.returncode != 0 and assertion in job.output and not job.result


@long_tail
def test_v1_on_two_ranks_copes_with_uneven_workers_and_mini_batches():
    settings = {name: 3 for case in ("workers", "mini-batch") for name in UNEVEN[case][0] if name != "trainer.use_v1"}
    settings |= TWO_RANKS | {"actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu": 6}
    job = command.run(["none"], guarded=True, settings=settings | NO_VALIDATION)
    assert job.done.returncode == 0 and job.report["verdict"] == "clean", job.output


@long_tail
@pytest.mark.parametrize("trainer", TRAINERS)
def test_check_ends_the_command_before_its_first_step(trainer):
    settings = {"trainer.save_freq": 1, "actor_rollout_ref.actor.ppo_mini_batch_size": 2}
    done, outcome, folder = command.checked(["none", "long"], TRAINERS[trainer] | NO_VALIDATION | settings)
    assert (done.returncode, outcome["result"]) == (0, "ready"), done.stderr
    assert (outcome["rows"], outcome["cut"], outcome["steps"], outcome["batch_size"]) == (8, 1, 4, 8)
    assert "Door" in outcome["example"]["pieces"][0]["text"] and "Door" not in checking.taught(outcome) != ""
    assert not (folder / "checkpoints").exists() and not command.metrics(folder)


@long_tail
def test_a_job_in_which_every_guard_has_a_bug():
    job = command.run(HEALTHY, guarded=True, modules=[f"{command.__package__}.broken_guards"], bugs=True)
    assert job.done.returncode == 0, job.output
    assert_healthy_steps_match(job, "V1")
    assert job.report["verdict"] == "partly-guarded"
    assert "verl.trainer.ppo.ray_trainer:compute_advantage" in job.report["failed_guards"]
