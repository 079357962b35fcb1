"""`swift sft` and `swift rlhf`: healthy runs are untouched, and each fault is named with ms-swift's own flags."""

import pytest

from integrations import proof, team, tools
from integrations.swift.rig import command
from integrations.tools import prove, triples

HEALTHY = {
    **{task: command(task) for task in ("sft", "dpo", "kto", "rm", "cpo", "orpo")},
    "lora": command("sft", tuner_type="lora"),
    "a reward model with lora": command("rm", tuner_type="lora"),
    "lazy tokenising": command("dpo", lazy_tokenize=True, gradient_accumulation_steps=2),
}
ONE_INFINITY = "[math.inf, *rewards[1:]] if self.calls == 3 else rewards"


def test_every_guard_attaches():
    proof.assert_every_guard_attaches("swift")


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_run(name):
    outcome = tools.untouched(HEALTHY[name])
    assert outcome.report["verdict"] == "partly-guarded"
    assert list(outcome.unwatched) == ["datasets"] and "ms-swift prepares" in outcome.unwatched["datasets"]


@pytest.mark.parametrize("settings", [{}, {"scale_rewards": "batch"}, {"advantage_estimator": "rloo", "beta": 0.04}])
def test_a_healthy_run_of_grpo(settings):
    tools.untouched(command("grpo", **settings), ("batches", "generation", "rewards", "steps"))


def test_distillation_names_its_batches_as_unwatched():
    distilling = command("gkd", teacher_model="model", teacher_model_type="llama", lmbda=0, sft_alpha=1)
    assert set(tools.untouched(distilling, ["steps"]).unwatched) == {"datasets", "batches"}


@pytest.mark.parametrize(("task", "tuning"), [("sft", "full"), ("dpo", "lora"), ("rm", "lora"), ("grpo", "full")])
def test_saves_and_resumes(task, tuning):
    tools.assert_saves_and_resumes(command, task, tuner_type=tuning, save_only_model=False)


def test_nan_weights_are_not_saved():
    bare, _ = prove(command("sft", weights=tools.nan_weight), "non-finite-step", "raise", "ms-swift 4.6.0")
    assert not bare.error and not bare.is_finite


def test_the_step_that_it_skips_without_a_word_is_reported():
    spoiled = command("sft", weights=tools.one_bad_gradient)
    _, guarded = prove(spoiled, "non-finite-step", "warn", "the trainer has skipped the step")
    assert "1 of 12 steps skipped" in guarded.report["verified"][0]


def test_a_learning_rate_of_zero():
    prove(command("dpo", learning_rate=0), "frozen-weights", "warn", "the learning rate is 0")


def test_nothing_to_train():
    prove(command("sft", freeze_parameters_ratio=1), "frozen-weights", "raise", "--freeze_parameters_ratio")


@pytest.mark.parametrize(("what", "side"), [("long_answers", "right"), ("long_prompts", "left")])
def test_cut_rows(what, side):
    prove(command("sft", triples(**{what: 2}), truncation_strategy=side), "cut-text", "warn", "raise --max_length")


def test_prompts_that_fill_the_limit():
    symptoms = ["non-finite-step", "frozen-weights"]
    prove(command("sft", triples(long_prompts=1)), "no-loss-tokens", "warn", "--max_length=64", also=symptoms)


def test_answers_that_are_masked_up_to_their_stop_token():
    prove(command("sft", answer={"loss": False}), "no-loss-tokens", "warn", "only the stop token", "--loss_scale")


@pytest.mark.parametrize("task", ["dpo", "rm"])
def test_pairs_that_are_cut_equal(task):
    cut = command(task, triples(long_answers=2))
    _, guarded = prove(cut, "identical-pair", "warn", "64 tokens that --max_length keeps", also=["cut-text"])
    tools.assert_counts_pairs_without_numbering_them(guarded, 12)


def test_a_template_of_another_model():
    prove(command("sft", template="llama3", max_length=200), "stop-token", "warn", "set --template to")


def test_an_infinite_reward_costs_only_its_group():
    """Unguarded, the gradient is NaN, and ms-swift drops the whole step."""
    _, guarded = prove(command("grpo", returned=ONE_INFINITY), "non-finite-reward", "fix", "'Judge'", "1 group")
    tied = "[0.0] * 4 + rewards[4:] if self.calls == 3 else rewards"
    assert guarded.digest == command("grpo", returned=tied).run().digest


def test_no_repair_where_one_group_moves_the_others():
    spoiled = command("grpo", returned=ONE_INFINITY, scale_rewards="batch")
    _, guarded = prove(spoiled, "non-finite-reward", "warn", "--scale_rewards batch", also=["non-finite-step"])
    assert all("'Judge'" in message for *_, message in guarded.findings)


def test_flat_rewards():
    prove(command("grpo", returned="[1.0] * len(rewards)"), "no-signal", "warn", "same reward", also=["frozen-weights"])


def test_a_function_that_never_scores():
    prove(command("grpo", reward_funcs="judge absent"), "dead-reward", "warn", "'Absent'")


@pytest.mark.parametrize("returned", ["[1.0]", "rewards[1:]", "['good'] * len(rewards)"])
def test_a_malformed_reward(returned):
    prove(command("grpo", returned=returned), "malformed-reward", "raise", "'Judge'")


def test_own_rules_and_metrics():
    tools.assert_own_rules_and_metrics(command("dpo"))


def test_own_rules_get_its_rollouts():
    outcome = tools.assert_own_rules_and_metrics(command("grpo"), ("Setup", "Tokens", "Rollouts", "Step"))
    fields = {"rewards", "groups", "lengths", "ids", "prompt_ids", "advantages", "stop_reasons", "rewards_by_function"}
    assert all(fields <= set(each["has"]) for each in team.events(outcome.folder / "logs", "Rollouts"))


@pytest.mark.processes
@pytest.mark.parametrize("task", ["dpo", "grpo"])
def test_the_real_command(task):
    tools.assert_the_real_command_is_untouched(command(task))


@pytest.mark.processes
def test_check():
    tools.assert_check_shows_the_cut(command("dpo", triples(long_answers=1)), "--max_length")
