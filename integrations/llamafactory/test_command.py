"""`llamafactory-cli train`: healthy runs are untouched, and each fault is named with LLaMA-Factory's own settings."""

import pytest

from integrations import proof, tools
from integrations.llamafactory.rig import command
from integrations.proof import long_tail
from integrations.tools import prove, triples

HEALTHY = {
    "sft": command("sft"),
    "dpo": command("dpo"),
    "rm": command("rm"),
    "packing": command("sft", packing=True),
    "kto": command("kto"),
    "orpo": command("dpo", pref_loss="orpo"),
    "lora": command("sft", finetuning_type="lora"),
    "neat packing": command("sft", neat_packing=True),
    "its own loss": command("sft", use_dft_loss=True),
    "loss on the prompt": command("sft", train_on_prompt=True, disable_shuffling=True),
    "a stream": command("dpo", streaming=True, max_steps=12, buffer_size=8, dataloader_num_workers=1),
}


@pytest.mark.parametrize("name", [*list(HEALTHY)[:4], *long_tail(*list(HEALTHY)[4:])])
def test_a_healthy_run(name):
    outcome = tools.untouched(HEALTHY[name])
    assert outcome.report["verdict"] == "partly-guarded"
    assert list(outcome.unwatched) == ["datasets"] and "LLaMA-Factory prepares" in outcome.unwatched["datasets"]


def test_whole_rows_that_fill_the_limit_exactly_are_not_cut():
    rows = [("And one?", f"It is {number}.", "") for number in range(8)]
    text = "<|im_start|>user\nAnd one?<|im_end|>\n<|im_start|>assistant\nIt is 0.<|im_end|>\n"
    length = len(proof.tokenizer().encode(text))
    tools.untouched(command("sft", rows, cutoff_len=length))
    prove(command("sft", rows, cutoff_len=length - 2), "cut-text", "warn")


def test_nan_weights_are_not_saved():
    bare, _ = prove(command("sft", weights=tools.nan_weight), "non-finite-step", "raise", "llamafactory 0.9.5")
    assert not bare.error and not bare.is_finite


@pytest.mark.parametrize("stage", ["sft", *long_tail("dpo")])
def test_a_bad_step_is_skipped(stage):
    bare, guarded = prove(command(stage, weights=tools.one_bad_gradient), "non-finite-step", "fix", "skipped the step")
    assert guarded.is_finite and not bare.is_finite


def test_a_learning_rate_of_zero():
    prove(command("sft", learning_rate=0), "frozen-weights", "warn", "the learning rate is 0")


def test_nothing_to_train():
    frozen = command("sft", finetuning_type="freeze", freeze_trainable_layers=0)
    prove(frozen, "frozen-weights", "raise", "freeze_trainable_layers")


@pytest.mark.parametrize("what", ["long_answers", "long_prompts"])
def test_cut_rows(what):
    prove(command("sft", triples(**{what: 2})), "cut-text", "warn", "raise cutoff_len")


@pytest.mark.parametrize("stage", ["dpo", "rm"])
def test_pairs_that_are_cut_equal(stage):
    cut = command(stage, triples(long_answers=2))
    _, guarded = prove(cut, "identical-pair", "warn", "64 tokens that cutoff_len keeps", also=["cut-text"])
    tools.assert_counts_pairs_without_numbering_them(guarded, 12)


def test_duplicates_are_not_blamed_on_the_limit():
    prove(command("dpo", triples(duplicates=2)), "identical-pair", "warn", "remove these duplicates")


@pytest.mark.parametrize("stage", ["sft", "dpo"])
def test_a_template_without_a_stop_token(stage):
    prove(command(stage, template="empty"), "stop-token", "warn", "set template to")


def test_a_template_of_another_model():
    bare, _ = prove(command("sft", template="llama3", cutoff_len=200), "unknown-token", "raise", "resize_vocab")
    assert "IndexError" in bare.error


@pytest.mark.parametrize(("stage", "tuning"), [("sft", "lora"), *long_tail(("dpo", "full"))])
def test_saves_and_resumes(stage, tuning):
    tools.assert_saves_and_resumes(command, stage, finetuning_type=tuning)


@pytest.mark.parametrize("tuning", long_tail("full", "lora"))
def test_a_reward_model_whose_callback_rewrites_each_checkpoint(tuning):
    tools.saves_soundly(command, "rm", finetuning_type=tuning)


def test_own_rules_and_metrics():
    tools.assert_own_rules_and_metrics(command("dpo"))


@pytest.mark.processes
def test_the_real_command():
    tools.assert_the_real_command_is_untouched(command("dpo"))


@pytest.mark.processes
def test_check():
    tools.assert_check_shows_the_cut(command("sft", triples(long_answers=1)), "cutoff_len")
