"""Why a run has no signal, and rewards that never score."""

import copy

import pytest

from integrations import proof
from integrations.proof import needs, prove, untouched
from integrations.trl import rig
from integrations.trl.rig import PROMPTS, VERSION, alternating

MARK = "<|im_start|>"
BIAS = needs(VERSION >= (0, 23), "generation_kwargs")


def grpo(*functions, rows=PROMPTS, steps=10, words=None, **settings):
    given = {"reward_funcs": list(functions)} | ({"processing_class": words} if words else {})
    return rig.training("GRPO", rows, given=given, max_steps=steps, logging_steps=100, **settings)


def favouring(*tokens):
    bias = [[[number], 9.0] for number in proof.tokenizer().convert_tokens_to_ids(list(tokens))]
    return {"generation_kwargs": {"sequence_bias": bias}, "max_completion_length": 8}


def by_length(completions, **_):
    return [float(len(text)) for text in completions]


def never(completions, **_):
    return [0.0] * len(completions)


def has_the_mark(completions, **_):
    return [float(MARK in text) for text in completions]


def unscored(completions, **_):
    return [None] * len(completions)


def test_identical_responses_are_put_down_to_sampling():
    shown = prove(grpo(by_length, top_k=1), "no-signal", "warn", "the same tokens", "generation_config")
    assert "reward function" not in shown.finding.message and shown.messages == ["no-signal"]


def test_responses_that_are_all_cut_off():
    prove(grpo(never), "no-signal", "warn", "same reward, 0", "cut off at max_completion_length")


@BIAS
def test_responses_that_differ_and_end():
    shown = prove(grpo(never, **favouring("<|im_end|>", "a", "b")), "no-signal", "warn", "check the reward function")
    assert "cut off" not in shown.finding.message


def test_the_only_function_that_varies_has_no_weight():
    shown = prove(
        grpo(alternating, never, reward_weights=[0.0, 1.0]), "no-signal", "warn", "'alternating'", "weight is 0"
    )
    assert shown.messages == ["no-signal"]


@BIAS
def test_a_special_token_that_the_reward_never_sees():
    writing = favouring(MARK, "a", "b")
    prove(grpo(has_the_mark, **writing), "no-signal", "warn", "'has_the_mark'", MARK, "decoding removes")
    assert prove(grpo(has_the_mark, alternating, **writing), "dead-reward", "warn", MARK).messages == ["dead-reward"]
    both = proof.guarded(grpo(has_the_mark, never, **writing))
    assert both.messages == ["dead-reward"] and {"no-signal", "frozen-weights"} <= set(both.rules)
    untouched(grpo(has_the_mark, alternating), allow=["dead-reward"], quiet=True)


def test_a_format_reward_whose_tag_the_template_has_opened():
    from trl.rewards import think_format_reward

    words = copy.deepcopy(proof.tokenizer())
    words.chat_template = words.chat_template.replace("assistant\n' }}", "assistant\n<think>' }}")
    chats = [{"prompt": proof.chat(row["prompt"])} for row in PROMPTS]
    prove(grpo(think_format_reward, alternating, rows=chats, words=words), "dead-reward", "warn", "already opened")
    untouched(grpo(think_format_reward, alternating, rows=chats), allow=["dead-reward"], quiet=True)


def test_a_function_that_never_gives_a_score():
    prove(grpo(unscored, alternating), "dead-reward", "warn", "'unscored' has not given one score", "10 prompts")


def test_a_function_for_rows_that_come_late():
    def for_sums(completions, task, **_):
        return [float(row) if each == "sum" else None for row, each in enumerate(task)]

    rows = [{"prompt": f"Row {number}:", "task": "sum" if number == 11 else "river"} for number in range(12)]
    untouched(grpo(for_sums, alternating, rows=rows, steps=12, shuffle_dataset=False))


@pytest.mark.parametrize(("function", "value"), [(rig.constant, 1), (never, 0)])
def test_a_constant_reward_shows_only_in_the_summary(function, value):
    action = grpo(function, alternating)
    untouched(action, allow=["dead-reward"], quiet=True)
    summary = proof.summary(action)
    assert "guarded and clean" in summary and f"'{function.__name__}' was {value} throughout the first 10" in summary
