"""What verl's SFT makes of a chat, the prompts of its RL loop, and `rlguard check` for its SFT."""

from types import SimpleNamespace

import pytest

from integrations import checking, proof, vocabularies
from integrations.proof import Crash, chat, needs, prove, untouched
from integrations.verl import rig
from integrations.verl.rig import VERSION
from integrations.verl.test_sft import KINDS, LONG, LONG_ANSWER, LONG_PROMPT, SHORT, SINGLE_TURN, SYSTEM, loss_tokens

BY_TURNS = needs(VERSION >= (0, 7), "dataset that renders each turn alone")
TURNS = "{% for m in messages %}{{ m.role }}: {{ m.content if m.content is string }}<|im_end|>{% endfor %}"
TURNS += "{% if add_generation_prompt %}assistant:{% endif %}"


def checked(rows, tokenizer, **settings):
    return rig.in_a_run(loss_tokens(rows, tokenizer=tokenizer, max_length=256, **settings))


def refusing(condition):
    return vocabularies.changed(
        chat_template=f"{{% if {condition} %}}{{{{ raise_exception('no') }}}}{{% endif %}}{TURNS}"
    )


@needs(VERSION >= (0, 8), "second try with a user turn in front")
def test_a_template_that_wants_a_user_turn_and_the_system_first():
    strict = refusing("'user' not in messages|map(attribute='role') or 'system' in messages[1:]|map(attribute='role')")
    rows = [chat(*SHORT)] * 30 + [SHORT] + [chat(*SHORT)] * 30
    shown = prove(checked(rows, strict), "template-mismatch", "raise", "valid chats", "row 30", "refuses single turns")
    assert isinstance(shown.bare, Crash)
    untouched(checked(rows[:2], strict))


@BY_TURNS
def test_a_template_whose_roles_must_alternate():
    alternating = refusing("messages|length > 1 and messages[0].role == messages[1].role")
    assert isinstance(prove(checked([SHORT], alternating), "template-mismatch", "raise", "two user turns").bare, Crash)


@BY_TURNS
def test_turns_that_do_not_add_up():
    qwen = vocabularies.load("qwen3")
    rows = [SYSTEM + chat("Hi", "Hello there.", "Door?", "<think>\nHm.\n</think>\n\nLeft.")]
    shown = prove(checked(rows, qwen), "template-mismatch", "raise", "data.ignore_input_ids_mismatch=True")
    assert shown.bare.is_a(AssertionError)
    prove(checked(rows, qwen, ignore_input_ids_mismatch=True), "template-mismatch", "warn", "leaves that part out")
    untouched(checked([SHORT], qwen, ignore_input_ids_mismatch=True))


@BY_TURNS
def test_a_generation_prompt_that_is_no_prefix():
    action = checked([("Tide?", "Do not sail before it turns.")], vocabularies.always_thinking())
    prove(action, "template-mismatch", "warn", "ends with '<think>\\n'")


@pytest.mark.parametrize("family", ["smollm2", "qwen2_5", "llama3_1"])
def test_real_tokenizers_with_their_own_templates(family):
    assert all(untouched(checked([SHORT, ("Hi", "Hello there.", *SHORT)], vocabularies.load(family))))


@pytest.mark.parametrize("kind", KINDS)
def test_every_answer_loses_its_stop(kind):
    shown = prove(loss_tokens([LONG_ANSWER] * 2, kind), "stop-token", "warn", "none of the 2 rows")
    assert shown.messages == ["cut-text"]


@needs(SINGLE_TURN, "dataset that appends EOS")
def test_a_tokenizer_without_eos():
    action = loss_tokens([SHORT] * 2, "single turn", tokenizer=vocabularies.changed(eos_token=None))
    assert prove(action, "stop-token", "raise", "no EOS token").bare.is_a(TypeError)


def test_sharegpt_rows():
    rows = [[{"from": "human", "value": "Door?"}, {"from": "gpt", "value": "Left."}]]
    assert isinstance(prove(checked(rows, None), "malformed-row", "raise", "ShareGPT's keys").bare, Crash)


def test_prompts_with_two_bos():
    class Trainer(SimpleNamespace):
        def fit(self, first):
            batch = rig.rollouts([0.0, 1.0])
            batch.batch["prompts"][:, :first] = self.tokenizer.bos_token_id
            return rig.advantages(batch)

    trainer = Trainer(config=rig.config(), global_steps=1, tokenizer=proof.tokenizer())
    prove(lambda: trainer.fit(2), "doubled-bos", "warn", "2 of 2 prompts")
    untouched(lambda: trainer.fit(1))


def test_check_counts_the_chats_that_are_lost_and_cut(tmp_path, capfd):
    rows = [{"messages": SYSTEM + chat(*row)} for row in (SHORT, LONG_PROMPT, LONG_ANSWER)] + [{"messages": None}]
    result = checking.counts(capfd, checking.write_jsonl(tmp_path / "d.jsonl", rows), "verl-sft", 64)
    assert (result["examples"], result["cut_examples"]) == ({"no-loss-tokens": [1], "malformed-row": [3]}, [2])


def test_check_on_a_prompt_and_a_response(tmp_path, capfd):
    data = checking.write_jsonl(
        tmp_path / "d.jsonl", [{"prompt": "Door?", "response": text} for text in ("Left.", LONG)]
    )
    code, outcome, err = checking.check(capfd, data, "verl-sft", 64, "--json")
    assert outcome["results"][0]["cut_examples"] == [1] if SINGLE_TURN else code == 2 and "whole chats only" in err
