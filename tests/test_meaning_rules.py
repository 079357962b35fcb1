"""The rules about whole rows, images, the reference, unused settings and packing, on plain events."""

import math

import pytest

from rlguard.events import Answer, Dataset, Images, Leak, Plugged, Reason, ReferenceGap, Tools
from tests.test_trajectory_rules import findings

WHY, WHY_OTHERS = Reason("a shift", "mend it"), Reason("other roles", "mask them")
QUESTION, LONG = "Where does the wind blow from?", "It blows from the north, and it will turn to the west by noon."


def message(role, content="", **more):
    return {"role": role, "content": content, **more}


def call(name, **arguments):
    return message("assistant", tool_calls=[{"function": {"name": name, "arguments": arguments}}])


def schema(name, **properties):
    return {"function": {"name": name, "parameters": {"properties": properties}}}


def row(chat, taught, number=0, **more):
    rendered = more.pop(
        "rendered", "".join(f"<{each['role']}>{each['content']}{each.get('tool_calls', '')}" for each in chat)
    )
    texts = more.pop("texts", [each["content"] for each in chat if each["role"] == "assistant"])
    return Answer(number, texts, rendered, taught, lambda: WHY, chat=chat, users_header="<user>", **more)


def messages(*rows):
    return [each.message for each in findings(Dataset(length=len(rows), answers=rows))]


ONE = [message("user", QUESTION), message("assistant", LONG)]
TWO = [*ONE, message("user", "And what about tomorrow?"), message("assistant", "West, all day long.")]
THINKING = [ONE[0], message("assistant", f"<think>The flag points south.</think>{LONG}"), *TWO[2:]]
TOOL = [ONE[0], call("wind", city="Oslo"), message("tool", "north, at twelve knots"), ONE[1]]
STRING = {"type": "string"}


@pytest.mark.parametrize(
    ("answer", "phrase"),
    [
        (row(ONE, [LONG[5:]]), "start carries no loss"),
        (row(ONE, [LONG[:-5]]), "end of an answer carries no loss"),
        (row(TWO, [LONG[:40], TWO[3]["content"]], texts=[TWO[3]["content"]], optional=[LONG]), "end of an answer"),
        (row(TWO, [f"{LONG}<user>And", TWO[3]["content"]]), "text of the user's or a tool's"),
        (row(TOOL, [f"north, at twelve knots{LONG}"], why_others=lambda: WHY_OTHERS), "other roles"),
        (row([ONE[0], message("assistant", "North.<user>Why?")], ["North.<user>Why?"]), "text of the user's"),
        (row(ONE, [LONG], seen=f"<user>Where does the wind blow, today?<assistant>{LONG}"), "all of the row's turns"),
        (
            row(
                [call("wind", city="Oslo", ticker=None)],
                [""],
                tools=[schema("wind", city=STRING)],
                rendered="wind wind 'ticker': null",
            ),
            "nulls",
        ),
        (row([call("wind")], [""], tools=[schema("wind", ticker=None)], rendered='wind wind "ticker": null'), "nulls"),
    ],
)
def test_a_row_that_is_not_taught_as_it_is(answer, phrase):
    (text,) = messages(answer)
    assert text.startswith("rlguard[template-mismatch]: in 1 of 1 rows") and phrase in text, text
    assert "wind" not in text and "north" not in text


def test_without_schemas_the_other_rows_show_whose_argument_it_is():
    wind, stock = row([call("wind", city="Oslo", ticker=None)], [""]), row([call("stock", ticker="A")], [""], 1)
    assert messages(wind) == []
    assert "1 of 2 rows" in messages(wind, stock)[0]
    assert messages(wind, stock, row([call("wind", ticker="B")], [""], 2)) == []


@pytest.mark.parametrize(
    "answer",
    [
        row(TWO, [LONG, TWO[3]["content"]], seen="<system>Be brief." + row(TWO, []).rendered),
        row(TWO, [TWO[3]["content"]], texts=[TWO[3]["content"]], optional=[LONG]),
        row(THINKING, [LONG, TWO[3]["content"]], rendered=row(TWO, []).rendered, seen=row(TWO, []).rendered),
        row([ONE[0], message("assistant", f"You ask: {QUESTION} North.")], [f"You ask: {QUESTION} North."]),
        row([ONE[0], call("search", query=QUESTION)], [f"search {QUESTION}"]),
        row(
            [ONE[0], call("search", query=QUESTION * 2), message("tool", f'{{"query": "{QUESTION * 2}", "hits": 0}}')],
            [f'{{"name": "search", "arguments": {{"query": "{QUESTION * 2}"}}}}'],
        ),
        row(TWO, [f"{LONG}<user>", f"{TWO[3]['content']}<user>"]),
        row(TWO, [row(TWO, []).rendered], teaches_all_roles=True),
        row([call("wind", city=None)], [""], tools=[schema("wind", city=STRING)], rendered="wind wind 'city': null"),
        row([call("wind", ticker=None)], [""], tools=[schema("wind")], rendered="wind wind"),
    ],
    ids=[
        "system-prompt",
        "last-turn",
        "reasoning",
        "quote",
        "query",
        "echoed-arguments",
        "stop-header",
        "whole-chat",
        "nullable",
        "null-not-written",
    ],
)
def test_a_row_that_only_looks_so(answer):
    assert messages(answer) == []


def test_tools_that_the_template_leaves_out():
    hidden, shown = (row(TOOL, [LONG], tools=[schema("gauge")], rendered=text + LONG) for text in ("", "gauge"))
    assert "unused-setting" in messages(hidden)[0] and messages(hidden, shown) == []
    assert len(findings(Tools(offered=["gauge"], prompts=["Wind?"]))) == 1
    assert findings(Tools(offered=["gauge", "map"], prompts=["Wind?", "Use the gauge."])) == []


def test_a_reward_function_that_is_not_reached():
    given = {"old.path": "/home/scores.py", "new.path": "/home/other.py", "url": "http://me:secret@judge/score"}
    found = findings(Plugged(noun="reward function", given=given, reached=["/home/other.py"], why_not=WHY))
    assert ["old.path, 'scores.py'" in each.message for each in found] == [True, False]
    assert "secret" not in found[1].message


@pytest.mark.parametrize(
    ("fields", "phrase"),
    [
        ({"placeholders": [64, 40], "needed": [64, 64], "limit": 48}, "40 image tokens, and its images need 64"),
        ({"placeholders": [0, 2], "needed": [0, 1], "unit": "image"}, "take '<image>' out of the text"),
        ({"placeholders": [1, 1], "needed": [1, 2], "unit": "image"}, "has no placeholder"),
        ({"sampled": [0, 3]}, "sampling the token 5"),
    ],
)
def test_placeholders_that_do_not_fit(fields, phrase):
    (finding,) = findings(Images(**fields, placeholder=(5, "<image>"), source_rows=[8, 9]))
    assert finding.action == "warn" and phrase in finding.message and "dataset row 9" in finding.message


def test_text_among_rows_with_images():
    assert findings(Images(placeholders=[0, 64], needed=[0, 64], sampled=[0, 0], limit=70, is_fatal=True)) == []


@pytest.mark.parametrize(
    ("kl", "tokens", "same", "is_reported"),
    [
        (0.34, 50, True, True),
        (-0.34, 50, True, True),
        (0.34, 50, False, False),
        (0.004, 10**6, True, False),
        (0.05, 2, True, False),
        (math.nan, 50, True, False),
    ],
)
def test_a_policy_beside_its_reference(kl, tokens, same, is_reported):
    assert len(findings(ReferenceGap(kl=kl, tokens=tokens, same_weights=same))) == is_reported


def test_dropout_is_named_only_where_it_was_found():
    def text(**dropout):
        return findings(ReferenceGap(kl=0.3, tokens=50, same_weights=True, dropout=dropout))[0].message

    assert "dropout" not in text() and "set attention_dropout to 0" in text(attention_dropout=0.1)


@pytest.mark.parametrize(
    ("change", "has_experts", "leaks"),
    [(0.0, False, 0), (0.02, False, 1), (0.02, True, 0), (0.5, True, 1), (math.nan, False, 0)],
)
def test_a_packed_row_that_moves(change, has_experts, leaks):
    assert len(findings(Leak(change=change, has_experts=has_experts))) == leaks
