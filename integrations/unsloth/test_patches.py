"""Under Unsloth's real patches, healthy runs are untouched, and each fault is named."""

import pytest

from integrations import proof, tools
from integrations.tools import prove, triples
from integrations.unsloth.rig import TURNS, chats, command, pairs

ONLINE = ("datasets", "batches", "generation", "rewards", "steps")


@pytest.mark.parametrize("settings", [{}, {"responses_only": TURNS}, {"packing": True}], ids=str)
def test_a_healthy_run_of_sft(settings):
    outcome = tools.untouched(command("SFT", **settings))
    assert list(outcome.unwatched) == ["datasets"] and "Unsloth cuts" in outcome.unwatched["datasets"]


@pytest.mark.parametrize(("trainer", "parts"), [("DPO", ("datasets", "batches", "steps")), ("GRPO", ONLINE)])
def test_a_healthy_run_is_clean(trainer, parts):
    assert tools.untouched(command(trainer), parts).report["verdict"] == "clean"


def test_nan_weights_are_not_saved():
    bare, _ = prove(command("SFT", weights=tools.nan_weight), "non-finite-step", "raise", "unsloth 2026")
    assert not bare.error and not bare.is_finite


def test_a_bad_step_is_skipped():
    bare, guarded = prove(command("SFT", weights=tools.one_bad_gradient), "non-finite-step", "fix", "skipped the step")
    assert guarded.is_finite and not bare.is_finite


def test_a_doubled_bos():
    prove(command("SFT", chats(start=proof.tokenizer().bos_token)), "doubled-bos", "warn")


def test_no_stop_token():
    """Unsloth ends a text with it, and leaves ids as they are."""
    rows = [{"input_ids": proof.tokenizer().encode(row["text"])} for row in chats(end="")]
    prove(command("SFT", rows, responses_only=TURNS), "stop-token", "warn", "they end without")


def test_cut_rows():
    prove(command("SFT", chats(triples(long_answers=2))), "cut-text", "warn", "raise max_seq_length")


def test_pairs_that_are_cut_equal_are_dropped():
    """Its patch of the collator changes no meaning. Its DPO keeps TRL's name for the limit."""
    cut = command("DPO", pairs(triples(long_answers=2)))
    prove(cut, "identical-pair", "fix", "rows 0, 2, 4 and 9 more", "raise max_length")


def test_an_infinite_reward():
    bare, guarded = prove(command("GRPO", returned=tools.ONE_INFINITY), "non-finite-reward", "fix", "'judge'")
    assert guarded.is_finite and "RuntimeError" in bare.error


def test_flat_rewards():
    prove(command("GRPO", returned="[1.0] * len(rewards)"), "no-signal", "warn", "same reward", also=["frozen-weights"])


def test_a_function_that_never_scores():
    prove(command("GRPO", functions=["judge", "absent"]), "dead-reward", "warn", "'absent'")


def test_a_malformed_reward():
    prove(command("GRPO", returned="[1.0]"), "malformed-reward", "raise", "'judge'")


@pytest.mark.parametrize("trainer", ["SFT", "DPO"])
def test_own_rules_and_metrics(trainer):
    tools.assert_own_rules_and_metrics(command(trainer))


@pytest.mark.processes
def test_the_real_command():
    tools.assert_the_real_command_is_untouched(command("GRPO"), ONLINE)


@pytest.mark.processes
def test_check():
    tools.assert_check_shows_the_cut(command("SFT", chats(triples(long_answers=1))), "max_seq_length")
