"""Rows with images, on a tiny LLaVA."""

import pytest

from integrations.proof import Crash, needs, prove, untouched
from integrations.trl import rig, vision
from integrations.trl.rig import VERSION
from integrations.trl.vision import row

pytestmark = needs(VERSION >= (0, 23), "collator for images")
FORMS = ["messages", "SFT", *["DPO"] * (VERSION >= (1, 0)), *["KTO"] * (VERSION >= (1, 10))]
SOME_QUESTIONS = [f"What is {number}?" for number in range(4)]


def training(form, rows, template=vision.TEMPLATE, **settings):
    name = "SFT" if form == "messages" else form
    given = {"processing_class": vision.processor(template)} | (
        {"reward_funcs": rig.alternating} if name == "GRPO" else {}
    )
    limit = {"max_prompt_length": None} if name == "GRPO" and VERSION < (0, 26) else {}
    limit = limit if name == "GRPO" else {"max_length": None, **rig.ONE_EPOCH}
    return rig.training(name, rows, given=given, model=vision.model, **limit | settings)


@pytest.mark.parametrize("form", [*FORMS, "GRPO"])
def test_a_healthy_run_with_text_among_the_images(form):
    mixes = VERSION >= (1, 0) and form != "GRPO"  # older processors refuse a row without an image
    rows = [row(form, question, images=int(question != SOME_QUESTIONS[1] or not mixes)) for question in SOME_QUESTIONS]
    assert untouched(training(form, rows)).moved


@pytest.mark.parametrize("form", FORMS)
def test_a_limit_that_cuts_placeholders(form):
    rows = [row(form), row(form), row(form, images=4), row(form)]
    phrases = ("its images need 64", "dataset row 2", "max_length=56", "set max_length=None")
    assert isinstance(prove(training(form, rows, max_length=56), "image-mismatch", "raise", *phrases).bare, Crash)


def test_a_placeholder_in_the_text():
    rows = [row("messages"), row("messages", "<image>\nWhat is it?")]
    shown = prove(
        training("messages", rows), "image-mismatch", "raise", "2 image placeholders for 1 image", "dataset row 1"
    )
    # The processor that this release is pinned with raises StopIteration, which passes for the end of the epoch.
    assert shown.bare.steps == 0 if VERSION == (1, 10, 0) else isinstance(shown.bare, Crash)


def test_a_placeholder_that_the_policy_samples():
    number = vision.processor().image_token_id
    eager = {"suppress_tokens": None, "sequence_bias": [[[number], 100.0]]}
    rows = [row("GRPO", question) for question in SOME_QUESTIONS]
    shown = prove(
        training("GRPO", rows, generation_kwargs=eager), "image-mismatch", "raise", "dataset row", f"[{number}]"
    )
    assert isinstance(shown.bare, Crash)
    untouched(training("GRPO", rows, generation_kwargs=eager | {"suppress_tokens": [number]}))


def test_images_in_a_column_that_grpo_does_not_read():
    rows = [row("prompts", question) for question in SOME_QUESTIONS]
    if VERSION >= (0, 26):
        untouched(training("GRPO", rows))
    else:
        prove(training("GRPO", rows), "image-mismatch", "warn", "0 image placeholders for 1 image", "column 'image'")


@pytest.mark.parametrize(
    ("rule", "settings"),
    [
        ("cut-text", {"max_length": 40}),
        ("stop-token", {"template": vision.TEMPLATE.replace("<|im_end|>\n", "\n")}),
        ("no-loss-tokens", {"max_length": 24}),
    ],
)
def test_the_other_token_rules(rule, settings):
    rows = [row("SFT", question, "A square" + " of red" * (8 + at)) for at, question in enumerate(SOME_QUESTIONS * 4)]
    prove(training("SFT", rows, **settings), rule, "warn")


def test_an_answer_that_holds_the_users_next_turn():
    rows = [row("SFT", answer="Red.<|im_end|>\n<|im_start|>user\nAnd now?")] * 2
    prove(training("SFT", rows), "template-mismatch", "warn", "a batch with images", "text of the user's")
