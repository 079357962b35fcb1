"""`train_ppo_ray` on real Ray, with two ranks. A job takes about a minute, so each holds several cases.

`make test` runs two jobs: one healthy, and one with faults. The tests in one process compare with unguarded runs.
"""

import functools
import math
import subprocess

import pytest

from integrations import checking, proof, team
from integrations.openrlhf.ppo_ray.command import AGENT, checked_on_ray, every_row, on_ray, rows
from integrations.openrlhf.rig import LONG, VERSION

pytestmark = [pytest.mark.processes, proof.needs(VERSION >= (0, 11), "place in the tests on Ray")]
long_tail = pytest.mark.long_tail

TWO_RANKS = {"actor__num_gpus_per_node": 2}
FILTERED = {"algo__dynamic_filtering_enable": True}
DEFAULT_PATH = [
    "PromptDataset.__init__",
    "DeepspeedStrategy.setup_dataloader",
    "DeepspeedStrategy.setup_distributed",
    "SamplesGenerator._generate_vllm",
    "_collect_prompt_batch",
    "RolloutRayActor.generate_responses",
    "SingleTurnAgentExecutor._fetch_rewards_via_func",
    "SamplesGenerator._process_response_into_experience",
    "RemoteExperienceMaker.make_experience_batch",
    "RemoteExperienceMaker.compute_advantages_and_returns",
    "zero_pad_sequences",
    "ActorPPOTrainer.ppo_train",
    "DeepspeedStrategy.backward",
    "DeepSpeedEngine._take_model_step",
    "DeepspeedStrategy.save_model",
    "PolicyModelActor.save_model",
]


@functools.cache
def healthy(stage, *, guarded):
    return on_ray(rows(), guarded=guarded, ds__zero_stage=stage, **TWO_RANKS)


@pytest.mark.parametrize("stage", [2, pytest.param(3, marks=long_tail)])
def test_a_healthy_run_is_quiet_and_its_guards_were_called(stage):
    job = healthy(stage, guarded=True)
    job.assert_healthy("train_ppo_ray", DEFAULT_PATH)
    assert job.report["verified"] == [
        "weights finite; 0 of 2 steps skipped; weights moved (the policy)",
        "saved holds all 11 trained tensors",
    ]


@long_tail
@pytest.mark.parametrize("stage", [2, 3])
def test_a_healthy_run_has_the_same_bits(stage):
    bare, job = (healthy(stage, guarded=guarded) for guarded in (False, True))
    assert bare.result.has_moved and len(bare.result.steps) == 2
    assert proof.bits(job.result) == proof.bits(bare.result)


@long_tail
def test_check_ends_the_command_before_its_first_step():
    data = rows()
    data[7]["input"] += LONG
    done, outcome, folder = checked_on_ray(data, ckpt__save_steps=1, **TWO_RANKS)
    assert (done.returncode, outcome["result"]) == (0, "ready"), done.stderr
    assert (outcome["rows"], outcome["cut"], outcome["steps"], outcome["batch_size"]) == (8, 1, 2, 16)
    assert checking.taught(outcome) and not (folder / "saved").exists() and not (folder / "checkpoints").exists()


@long_tail
def test_unguarded_one_nan_saves_nan_weights_and_exits_0():
    bare = on_ray(rows("NaN"), guarded=False, ds__zero_stage=3, **TWO_RANKS)
    assert bare.done.returncode == 0 and not bare.result.is_finite


def test_faults_that_the_run_survives_on_zero_3(tmp_path):
    data = rows("NaN", "0.7 all", "other task all", "None log", "empty", "raise")
    data[7]["input"] += LONG
    held_out = checking.write_jsonl(tmp_path / "eval.jsonl", rows("NaN", size=2))
    flags = {
        "eval__dataset": held_out,
        "eval__steps": 2,
        "eval__n_samples_per_prompt": 2,
        "ckpt__best_metric_key": "none",
    }
    flags |= {"rollout__n_samples_per_prompt": 8, "train__batch_size": 32, "rollout__max_new_tokens": 8}
    flags |= {"logger__tensorboard_dir": tmp_path / "board", "more": team.variables()}
    job = on_ray(data, guarded=True, bad_passes="1:2", ds__zero_stage=3, **TWO_RANKS, **AGENT, **flags)
    assert job.done.returncode == 0, job.output
    assert job.result.is_finite and job.result.has_moved
    assert {(rule, each["action"]) for rule in job.rules for each in job.findings(rule)} == {
        ("non-finite-reward", "fix"),
        ("non-finite-reward", "warn"),
        ("non-finite-step", "fix"),
        ("tied-group", "warn"),
        ("ragged-column", "fix"),
        ("empty-response", "warn"),
        ("failed-rollout", "warn"),
        ("cut-text", "warn"),
    }
    assert "dataset row 1\n" in job.messages("non-finite-reward")[0]
    assert job.findings("failed-rollout")[0]["count"] == 2
    assert [step["passed"] for step in job.result.steps.values() if "passed" in step] == [0.75]
    assert list(proof.curves_in(job.logs)["skipped"]) == [1]

    team.assert_fields_are_as_documented(job.logs, "openrlhf", "RL")
    assert sorted(each["number"] for each in team.events(job.logs, "Step")) == [1, 1, 2, 2]
    assert set(team.EXAMPLES) <= set(job.report["own_rules"]) and job.output.count("rlguard[acme/high-rate]") == 1
    # Both ranks have skipped that one step.
    assert team.scalars(tmp_path / "board")["train/rlguard/non-finite-step"][1] == 1
    for rule, prompt in (
        ("non-finite-reward", "Door 1?"),
        ("empty-response", "Door 5?"),
        ("failed-rollout", "Door 6?"),
    ):
        assert any(prompt in (row["prompt"] or "") for row in team.evidence(job.logs, rule)), rule


@long_tail
@pytest.mark.parametrize("flags", [{}, {"train__async_enable": True}], ids=str)
def test_an_error_that_the_executor_swallows_stops_the_command(flags):
    job = on_ray(rows("raise"), guarded=True, **flags)
    job.assert_stopped_by("failed-rollout", "KeyError at reward.py:")
    assert job.result.weights is None and job.rules == ["failed-rollout"]


@long_tail
def test_a_filter_that_keeps_too_few_and_a_nan_that_it_discards():
    job = on_ray(rows("NaN", *["0 all"] * 5), guarded=True, **TWO_RANKS, **FILTERED)
    job.assert_stopped_by("zero-steps", "kept too few", "PolicyModelActor.save_model")
    assert job.findings("zero-steps")[0]["ranks"] and job.result.weights is None
    assert job.rules == ["non-finite-reward", "zero-steps"]


@long_tail
def test_a_filter_that_keeps_nothing():
    job = on_ray(every_row("0 all", size=48), guarded=True, **FILTERED)
    assert job.rules == ["no-signal", "zero-steps"] and "40 groups" in job.messages("no-signal")[0]


@long_tail
def test_a_micro_batch_with_no_token():
    job = on_ray(rows("empty", size=4), guarded=True, train__micro_batch_size=1, **AGENT)
    job.assert_stopped_by("empty-response", "ActorPPOTrainer.ppo_train", "left a whole micro-batch without a token")


UNEVEN = TWO_RANKS | {"train__batch_size": 8}


@long_tail
def test_a_last_batch_that_would_hang_is_named_at_the_start():
    job = on_ray(rows(size=7), guarded=True, **UNEVEN)
    job.assert_stopped_by("batch-stride", "gives the ranks 8, 4 rows", "--data.max_samples to 4, or add 1 to the 7")
    assert not job.result.steps


@long_tail
def test_a_filtered_batch_that_would_hang():
    job = on_ray(rows("0 all"), guarded=True, **UNEVEN, **FILTERED)
    job.assert_stopped_by("batch-stride", "gives the ranks 8, 4 rows", "the episode ends on an incomplete batch")
    assert list(job.result.steps) == [1]


@long_tail
def test_unguarded_that_last_batch_hangs():
    with pytest.raises(subprocess.TimeoutExpired) as hung:
        on_ray(rows(size=7), guarded=False, timeout=180, **UNEVEN)
    output = (hung.value.stdout + hung.value.stderr).decode(errors="replace")
    assert "Global step 1" in output and "Global step 2" not in output


@long_tail
def test_an_even_last_batch_is_left_alone():
    job = on_ray(rows(size=6), guarded=True, **UNEVEN)
    assert job.report["verdict"] == "clean" and list(job.result.steps) == [1, 2]


@long_tail
def test_a_lost_gradient_is_added_back_on_both_ranks():
    flags = TWO_RANKS | {"train__dynamic_batch_enable": True}
    whole = on_ray(rows(size=4), guarded=False, train__max_tokens_per_gpu=1000, **flags)
    job = on_ray(rows(size=4), guarded=True, rules="lost-gradient=fix", train__max_tokens_per_gpu=32, **flags)
    (finding,) = job.findings("lost-gradient")
    assert (finding["action"], finding["ranks"]) == ("fix", [0, 1])
    assert job.output.count("rlguard[lost-gradient]") == 1
    norm, expected = (each.result.steps[1]["actor_grad_norm"] for each in (job, whole))
    assert math.isclose(norm, expected, rel_tol=0.01)
