"""Answers that are cut, that start in the wrong place, or that TRL cannot read."""

import pytest
from datasets import Dataset

from integrations import proof, vocabularies
from integrations.proof import Crash, chat, needs, prove, untouched
from integrations.trl import rig
from integrations.trl.rig import LONG, PROMPTS, VERSION, pair, training

SCORED = {"reward_funcs": rig.alternating}
SHARE_GPT = [{"from": "human", "value": "Which way?"}, {"from": "gpt", "value": "Left."}]
MASKS_BY_LENGTH = VERSION < (1, 20)


def building(name, rows, **settings):
    return lambda: len(rig.build(name, rows, **settings).train_dataset)


def rendered(*turns):
    return {"text": proof.tokenizer().apply_chat_template(chat(*turns), tokenize=False)}


@pytest.mark.parametrize(
    ("short", "long", "settings"),
    [
        (rig.row_for("SFT"), {"prompt": "Which way?", "completion": LONG * 2}, {}),
        pytest.param(
            rig.row_for("SFT"),
            {"prompt": "Which way?", "completion": LONG * 2},
            {"packing": True},
            marks=rig.PACKS_MASKS,
        ),
        ({"messages": chat("Hi", "Left.")}, {"messages": chat("Hi", LONG)}, {}),
        (rendered("Hi", "Left."), rendered("Hi", LONG), {}),
    ],
    ids=["completions", "packed", "chats", "rendered chats"],
)
def test_sft_rows_that_are_cut(short, long, settings):
    rows = [short, long, short, long]
    shown = prove(building("SFT", rows, max_length=80, **settings), "cut-text", "warn", "2 of 4 rows", "rows 1, 3")
    fits = int(shown.finding.message.partition("raise max_length to ")[2].split()[0])
    assert proof.guarded(building("SFT", rows, max_length=fits, **settings)).rules == []
    assert proof.guarded(building("SFT", rows, max_length=fits - 1, **settings)).rules == ["cut-text"]


@pytest.mark.parametrize("name", ["DPO", "KTO", "CPO", "ORPO"])
def test_preference_rows_that_are_cut(name):
    rows = [pair(), pair(chosen=" left" + LONG), pair(), pair()]
    if name == "KTO":
        rows = [{"prompt": row["prompt"], "completion": row["chosen"], "label": True} for row in rows]
    shown = prove(building(name, rows, max_length=32), "cut-text", "warn", "1 of 4 rows", "; row 1\n", "max_length=32")
    assert shown.messages == ["cut-text"]


@needs(VERSION < (0, 26), "limit on prompts")
@pytest.mark.parametrize("name", ["DPO", *rig.GROUP_TRAINERS])
def test_prompts_that_are_cut(name):
    action = building(name, [pair(), pair(LONG)], given=None if name == "DPO" else SCORED, max_prompt_length=16)
    prove(action, "cut-text", "warn", "1 of 2 prompts", "max_prompt_length=16", "their start")


def test_a_streams_answers_are_seen_in_its_batches():
    rows = rig.stream([{"prompt": "Which way?", "completion": LONG}] * 4)
    shown = prove(training("SFT", rows, max_length=16), "cut-text", "warn", "2 of 2 rows in a batch")
    assert shown.messages == ["cut-text"]


@pytest.mark.parametrize("settings", [{}, {"packing": True}, {"packing": True, "packing_strategy": "wrapped"}])
def test_plain_text_may_be_cut(settings):
    untouched(training("SFT", [{"text": LONG}] * 4, max_length=8, **settings))


def test_padding_may_be_cut():
    row = {"input_ids": [100, 101, 102, 200, 201, 2] + [0] * 20, "labels": [-100] * 3 + [200, 201, 2] + [-100] * 20}
    untouched(training("SFT", [row] * 4, max_length=16))


def test_a_generation_prompt_that_is_no_prefix():
    rows = [{"prompt": chat("Tide?"), "completion": chat("", "Do not sail before it turns.")[1:]}] * 4
    action = building("SFT", rows, given={"processing_class": vocabularies.always_thinking()})
    if VERSION >= (0, 24) and MASKS_BY_LENGTH:
        prove(action, "template-mismatch", "warn", "4 of 4 rows", "ends with '<think>\\n'")
    else:  # before, the prompt was measured without it
        untouched(action)


def test_a_template_that_marks_the_answer_late():
    template = (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.role == 'assistant' %}{{ m.content[:6] }}"
        "{% generation %}{{ m.content[6:] }}<|im_end|>{% endgeneration %}{% else %}{{ m.content }}<|im_end|>{% endif %}"
        "{% endfor %}"
    )
    rows, given = (
        [{"messages": chat("Tide?", "Do not sail.")}] * 4,
        {"processing_class": vocabularies.changed(chat_template=template)},
    )
    shown = prove(
        building("SFT", rows, given=given, assistant_only_loss=True), "template-mismatch", "warn", "{% generation %}"
    )
    assert "sail" not in shown.finding.message


@needs(MASKS_BY_LENGTH, "mask that goes by the prompt's length")
@pytest.mark.parametrize(("answer", "printed"), [("left", True), ("left and then over the water", False)])
def test_a_prompt_that_ends_on_a_space(answer, printed):
    action = building("SFT", [{"prompt": "Answer: ", "completion": answer}] * 4)
    assert bool(prove(action, "template-mismatch", "warn", "one token spans").messages) == printed


@pytest.mark.parametrize(
    ("name", "rows", "phrases"),
    [
        ("SFT", [{"text": "Go"}, {"text": None}], ["'text' is null", "row 1"]),
        ("SFT", [{"prompt": "Sum?", "completion": 4}], ["'completion' has the type int"]),
        ("SFT", [{"messages": SHARE_GPT}], ["ShareGPT's keys", "'role' and 'content'"]),
        ("SFT", [{"question": "Sum?"}], ["no column 'text'", "dataset_text_field"]),
        ("DPO", [pair(), pair(), pair(rejected=None)], ["'rejected' is null", "row 2"]),
        ("DPO", [pair(SHARE_GPT[:1], SHARE_GPT[1:], SHARE_GPT[1:])], ["ShareGPT's keys"]),
        ("Reward", [{"chosen": "a", "rejected": "b"}, {"chosen": None, "rejected": "b"}], ["'chosen' is null"]),
        (
            "KTO",
            [{"prompt": "Way?", "completion": each, "label": True} for each in ("a", None)],
            ["'completion' is null"],
        ),
        ("ORPO", [pair(), pair(None)], ["'prompt' is null"]),
    ],
)
def test_rows_on_which_trl_crashes_or_keeps_nothing(name, rows, phrases):
    bare = prove(building(name, rows), "malformed-row", "raise", *phrases).bare
    assert isinstance(bare, Crash) or bare == 0


def test_sharegpts_roles_are_trained_as_they_are():
    action = building("SFT", [{"conversations": SHARE_GPT}] * 2)
    assert prove(action, "malformed-row", "warn", "role 'gpt'", "'user' and 'assistant'").bare == 2


@pytest.mark.parametrize("name", rig.GROUP_TRAINERS)
def test_a_null_prompt_is_found_before_the_run_comes_to_it(name):
    rows = [*PROMPTS[:3], {"prompt": None}]
    action = training(name, rows, given=SCORED, max_steps=-1, num_train_epochs=1)
    assert isinstance(prove(action, "malformed-row", "raise", "'prompt' is null", "row 3").bare, Crash)
    prove(building(name, rows, given=SCORED), "malformed-row", "warn")


def test_a_null_in_a_stream():
    action = training("SFT", rig.stream([{"text": "Go"}] * 2 + [{"text": None}] * 2))
    assert isinstance(prove(action, "malformed-row", "raise", "'text' is null").bare, Crash)


def test_rows_that_only_look_malformed():
    call = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "look", "arguments": "{}"}}]}
    qwen = {"processing_class": vocabularies.load("qwen2_5")}
    untouched(building("SFT", [{"messages": [*chat("Way?"), call]}] * 2, given=qwen))
    untouched(building("SFT", [{"text": "Go", "note": None}] * 2))
    untouched(building("SFT", [{"text": None, "way": "left"}] * 2, given={"formatting_func": lambda row: row["way"]}))
    knows_gpt = vocabularies.changed(
        chat_template="{% for m in messages %}{{ m.role == 'gpt' }}{{ m.content }}{% endfor %}"
    )
    untouched(building("SFT", [{"conversations": SHARE_GPT}] * 2, given={"processing_class": knows_gpt}))
    lazy = Dataset.from_list([{"prompt": None}] * 2).with_transform(
        lambda rows: {"prompt": ["Go"] * len(rows["prompt"])}
    )
    untouched(building("GRPO", lazy, given=SCORED))
