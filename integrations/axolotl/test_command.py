"""`axolotl train`: healthy runs are untouched, and each fault is named with Axolotl's own settings."""

import pytest

from integrations import tools
from integrations.axolotl.rig import LORA, command
from integrations.tools import prove, triples

HEALTHY = {
    "sft": command("sft"),
    "dpo": command("dpo"),
    "lora": command("sft", **LORA),
    "packing": command("sft", sample_packing=True),
}


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_run(name):
    outcome = tools.untouched(HEALTHY[name])
    assert outcome.report["verdict"] == "partly-guarded"
    assert list(outcome.unwatched) == ["datasets"] and "Axolotl prepares" in outcome.unwatched["datasets"]


def test_a_healthy_run_of_grpo():
    tools.untouched(command("grpo"), ("batches", "generation", "rewards", "steps"))


@pytest.mark.parametrize(("task", "settings"), [("sft", LORA), ("dpo", {})], ids=["lora", "dpo"])
def test_saves_and_resumes(task, settings):
    tools.assert_saves_and_resumes(command, task, **settings)


def test_nan_weights_are_not_saved():
    bare, _ = prove(command("sft", weights=tools.nan_weight), "non-finite-step", "raise", "axolotl 0.21.0")
    assert not bare.error and not bare.is_finite


def test_a_bad_step_is_skipped():
    bare, guarded = prove(command("sft", weights=tools.one_bad_gradient), "non-finite-step", "fix", "skipped the step")
    assert guarded.is_finite and not bare.is_finite


def test_a_learning_rate_of_zero():
    prove(command("sft", learning_rate=0.0), "frozen-weights", "warn", "the learning rate is 0")


def test_nothing_to_train():
    prove(command("sft", unfrozen_parameters=["nothing"]), "frozen-weights", "raise", "unfrozen_parameters")


def test_cut_rows():
    prove(command("sft", triples(long_answers=2)), "cut-text", "warn", "raise sequence_len")


def test_pairs_that_are_cut_equal():
    """Axolotl has cut and shuffled them, and has fixed the number of steps."""
    cut = command("dpo", triples(long_answers=2))
    _, guarded = prove(cut, "identical-pair", "warn", "raise sequence_len", "max_steps=12", also=["cut-text"])
    assert not any("duplicates" in message for *_, message in guarded.findings)
    tools.assert_counts_pairs_without_numbering_them(guarded, 12)


def test_a_run_whose_pairs_are_all_cut_equal_is_stopped():
    prove(command("dpo", triples(long_answers=1)), "empty-dataset", "raise", "sequence_len", also=["identical-pair"])


def test_duplicates_are_not_blamed_on_the_limit():
    prove(command("dpo", triples(duplicates=2)), "identical-pair", "warn", "remove these duplicates")


def test_a_masked_stop_token():
    prove(command("sft", dataset={"train_on_eos": "none"}), "stop-token", "warn", "train_on_eos")


def test_a_role_that_the_data_lacks():
    masked = command("sft", dataset={"roles_to_train": ["bot"]})
    prove(masked, "no-loss-tokens", "warn", "roles_to_train", also=["non-finite-step", "frozen-weights"])


def test_a_template_of_another_model():
    prove(command("sft", chat_template="llama3", sequence_len=200), "stop-token", "warn", "set chat_template to")


def test_an_infinite_reward():
    spoiled = command("grpo", returned=tools.ONE_INFINITY)
    _, guarded = prove(spoiled, "non-finite-reward", "fix", "'judge'", "1 group")
    assert guarded.is_finite and "dataset row" not in guarded.findings[0][2]


def test_flat_rewards():
    prove(command("grpo", returned="[1.0] * len(rewards)"), "no-signal", "warn", "same reward", also=["frozen-weights"])


def test_a_function_that_never_scores():
    prove(command("grpo", functions=["judge", "absent"]), "dead-reward", "warn", "'absent'")


def test_a_malformed_reward():
    prove(command("grpo", returned="[1.0]"), "malformed-reward", "raise", "'judge'")


@pytest.mark.parametrize("task", ["sft", "dpo"])
def test_own_rules_and_metrics(task):
    tools.assert_own_rules_and_metrics(command(task, save_strategy="epoch"))


@pytest.mark.processes
def test_the_real_command():
    tools.assert_the_real_command_is_untouched(command("sft"))


@pytest.mark.processes
def test_check():
    tools.assert_check_shows_the_cut(command("sft", triples(long_answers=1)), "sequence_len")
