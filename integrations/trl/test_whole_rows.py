"""What is taught is what the row says: with tools, in every turn, and on both sides of a pair."""

import json

import pytest

from integrations import proof, vocabularies
from integrations.proof import chat, needs, prove, untouched
from integrations.trl import rig
from integrations.trl.rig import VERSION, pair

TOOLS = {"weather": "city", "stock": "ticker"}
KEEPS_BOTH_SIDES = needs(VERSION >= (1, 0), "table that holds a pair's messages beside its tokens")


def building(name, rows, tokenizer=None, **settings):
    given = {"processing_class": tokenizer or proof.tokenizer()}

    def action():
        trainer = rig.build(
            name, rows, given=given, model=lambda: rig.load("CausalLM", given["processing_class"]), **settings
        )
        return [
            trainer.processing_class.decode(row.get("input_ids") or row["chosen_ids"]) for row in trainer.train_dataset
        ]

    return action


def with_a_call(name, as_text=False, value="Oslo"):
    arguments, properties = {TOOLS[name]: value}, {TOOLS[name]: {"type": "string"}}
    tools = [
        {"type": "function", "function": {"name": name, "parameters": {"type": "object", "properties": properties}}}
    ]
    call = {
        "type": "function",
        "function": {"name": name, "arguments": json.dumps(arguments) if as_text else arguments},
    }
    turns = [
        {"role": "user", "content": "Please look it up for me."},
        {"role": "assistant", "content": "<think>\nI had better ask.\n</think>\n\n", "tool_calls": [call]},
        {"role": "tool", "content": "north, at twelve knots"},
        {"role": "assistant", "content": "<think>\nThat settles it.\n</think>\n\nIt blows from the north."},
        *chat("Thanks. And tomorrow, then?", "You ask: Thanks. And tomorrow, then? West."),
    ]
    return {"messages": turns, "tools": json.dumps(tools) if as_text else tools}


def test_calls_that_gain_each_others_arguments():
    qwen = vocabularies.load("qwen2_5")
    action = building("SFT", [with_a_call(name) for name in TOOLS], qwen)
    if '"ticker": null' not in action()[0]:  # some releases take every null out
        assert VERSION < (1, 0) and untouched(action)
        return
    shown = prove(action, "template-mismatch", "warn", "2 of 2 rows", "another tool's arguments")
    assert "ticker" not in shown.finding.message
    assert "null" not in "".join(untouched(building("SFT", [with_a_call(name, True) for name in TOOLS], qwen)))


def _marking(family):
    """TRL 1.20 swaps the template by itself."""
    if VERSION >= (1, 20):
        return vocabularies.load(family)
    return vocabularies.changed(family, chat_template=vocabularies.template(f"{family}_training"))


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("family", ["qwen2_5", "qwen3", "llama3_1"])
def test_real_templates_with_tools_and_reasoning(family, masked):
    rows = [with_a_call("weather"), with_a_call("weather", value=None)]
    if family == "llama3_1":  # it takes any message that has the key for a call, and the table gives the key to all
        rows = [
            {
                "messages": chat(
                    *(
                        each["content"]
                        for each in row["messages"]
                        if each["role"] != "tool" and "tool_calls" not in each
                    )
                ),
                "tools": row["tools"],
            }
            for row in rows
        ]
    untouched(
        building(
            "SFT",
            rows,
            _marking(family) if masked else vocabularies.load(family),
            assistant_only_loss=masked,
            max_length=None,
        )
    )


def test_tools_that_the_template_leaves_out():
    prove(building("SFT", [with_a_call("weather")] * 2), "unused-setting", "warn", "2 rows with tools")


def test_a_completion_that_holds_a_tools_output():
    turns = with_a_call("weather")["messages"]
    rows, qwen = [{"prompt": turns[:1], "completion": turns[1:4]}] * 2, _marking("qwen2_5")
    prove(building("SFT", rows, qwen), "template-mismatch", "warn", "a tool's carries loss", "assistant_only_loss=True")
    with_the_setting = building("SFT", rows, qwen, assistant_only_loss=True)
    if VERSION >= (0, 23):
        untouched(with_the_setting)
    else:
        assert "assistant_only_loss" not in prove(with_the_setting, "template-mismatch", "warn").finding.message


@KEEPS_BOTH_SIDES
def test_a_pair_with_two_histories():
    question = "And where does the wind blow from in the evening?"
    rows = [{"chosen": chat("Hi", "Hello.", "Wind?", "North"), "rejected": chat("Hi", "Hello.", question, "South")}]
    prove(building("DPO", rows * 2), "template-mismatch", "warn", "chosen and rejected differ before their last turn")


@KEEPS_BOTH_SIDES
def test_the_rejected_side_is_compared_too():
    spilled = chat("", "South.<|im_end|>\n<|im_start|>user\nSure?")[1:]
    rows = [pair(chat("Wind?"), chat("", "North.")[1:], spilled)] * 2
    prove(building("DPO", rows), "template-mismatch", "warn", "the answer itself holds turns")
