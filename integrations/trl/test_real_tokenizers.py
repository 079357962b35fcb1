"""Healthy runs on real tokenizers with their own chat templates."""

import pytest

from integrations import proof, vocabularies
from integrations.proof import chat, untouched
from integrations.trl import rig
from integrations.trl.rig import VERSION, with_tokenizer

ANSWERS = [" Go left" + " on" * number + ".\n" for number in reversed(range(7))]
ANSWERS.append("<think>\nThe water is high.\n</think>\n\nGo left.")
DIALOGUES = [{"messages": chat("Hi", "Hello there.", "Which way?", answer)} for answer in ANSWERS]
COMPLETIONS = [{"prompt": row["messages"][:-1], "completion": row["messages"][-1:]} for row in DIALOGUES]
PAIRS = [rig.pair(row["prompt"], row["completion"], chat("", "No idea.")[1:]) for row in COMPLETIONS]
LONGEST_FIRST = (
    {"train_sampling_strategy": "group_by_length"} if rig.TRANSFORMERS >= (5, 2) else {"group_by_length": True}
)
RUNS = {
    "completions, sorted by length": ("SFT", COMPLETIONS, LONGEST_FIRST),
    "packed chats": ("SFT", DIALOGUES, {"packing": True, "max_length": 256}),
    "multi-turn masks, padding-free": (
        "SFT",
        DIALOGUES,
        {"assistant_only_loss": True, "padding_free": True, "max_length": None},
    ),
    "plain text": ("SFT", [{"text": "The water" + answer} for answer in ANSWERS], {"max_length": 8}),
    "pairs": ("DPO", PAIRS, {}),
    "prompts": (
        "GRPO",
        [{"prompt": row["prompt"]} for row in COMPLETIONS],
        {"given": {"reward_funcs": rig.alternating}},
    ),
}


@pytest.mark.parametrize("run", RUNS)
@pytest.mark.parametrize("family", [*proof.long_tail("smollm2", "qwen2_5"), "qwen3", "llama3_1"])
def test_a_healthy_run(family, run):
    name, rows, settings = RUNS[run]
    tokenizer = vocabularies.load(family)
    if "assistant_only_loss" in settings and VERSION < (1, 20):  # that release swaps the template by itself
        tokenizer = vocabularies.changed(family, chat_template=vocabularies.template(f"{family}_training"))
    untouched(with_tokenizer(name, rows, tokenizer, max_steps=1, per_device_train_batch_size=8, **settings))
