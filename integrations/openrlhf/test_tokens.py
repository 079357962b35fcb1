"""What the offline commands teach: answers that are cut or start late, and tokens that are doubled or unknown."""

import pytest

from integrations import checking, proof, vocabularies
from integrations.openrlhf import cpu_cli, rig
from integrations.openrlhf.cpu_cli import training
from integrations.openrlhf.ppo_ray.command import RUNS_HERE, in_one_process, rows
from integrations.openrlhf.rig import LONG, MAX_LEN, items, pair
from integrations.proof import chat, prove, untouched

GOOD = chat("", "Do not sail before the tide turns.")[1:]
BAD = chat("", "Sail whenever you like.")[1:]
ANSWERED = [{"input": f"Door {number}?", "output": " left"} for number in range(24)]


def sft(rows, tokenizer, **options):
    return lambda: items(rig.sft(rows, 256, chat=True, tokenizer=tokenizer, **options))


def dpo(rows, tokenizer, **options):
    return lambda: items(rig.pairs(rows, 256, chat=True, tokenizer=tokenizer, **{"is_dpo": True} | options))


def test_a_generation_prompt_that_is_no_prefix():
    thinking, phrases = vocabularies.always_thinking(), ("2 of 2 rows", "ends with '<think>\\n'")
    shown = prove(sft([{"input": chat("Tide?"), "output": GOOD}] * 2, thinking), "template-mismatch", "warn", *phrases)
    assert "<think>\nail before" in thinking.decode(shown.bare[0][0][0]) and "sail" not in shown.finding.message
    for is_dpo in (True, False):
        prove(dpo([pair(chat("Tide?"), GOOD, BAD)] * 2, thinking, is_dpo=is_dpo), "template-mismatch", "warn", *phrases)


def test_an_answer_that_opens_with_what_the_prompt_supplies():
    thought = chat("", "<think>\nThe tide is out.\n</think>\nWait.")[1:]
    untouched(sft([{"input": chat("Tide?"), "output": thought}], vocabularies.always_thinking()))


def test_sides_with_different_prompts():
    row = {"chosen": chat("Is the tide out or in today?") + GOOD, "rejected": chat("Tide?") + BAD}
    prove(dpo([row], proof.tokenizer(), prompt_key=None), "template-mismatch", "warn", "differ before their last turn")


@pytest.mark.parametrize(("answer", "printed"), [("left", True), ("left and then over the water", False)])
def test_the_default_template_ends_on_a_space(answer, printed):
    action = lambda: items(rig.sft([{"input": "Way?", "output": answer}], input_template="User: {}\nAssistant: "))  # noqa: E731
    assert bool(prove(action, "template-mismatch", "warn", "one token spans").messages) == printed


@pytest.mark.parametrize("family", vocabularies.NAMES)
def test_real_tokenizers_with_their_own_templates(family):
    tokenizer, turns = vocabularies.load(family), chat("Hi", "Hello there.", "Tide?")
    untouched(sft([{"input": turns, "output": GOOD}], tokenizer))
    if family != "qwen3":  # test_agents.py shows how its template shifts that mask
        untouched(sft([{"input": turns + GOOD}], tokenizer, output_key=None, multiturn=True))
    untouched(dpo([pair(turns, GOOD, BAD)], tokenizer))


def test_rows_that_are_cut():
    data = [{"input": LONG, "output": " left"}, *ANSWERED[:2], {"input": "Door?", "output": LONG}]
    phrases = "1 of 3 rows", "row 3", f"{MAX_LEN}=32", "puts EOS where"
    prove(lambda: items(rig.sft(data)), "cut-text", "warn", *phrases)
    both = [pair(), pair(chosen=" left" + LONG), pair(chosen=LONG + "a", rejected=LONG + "b")]
    run = proof.guarded(lambda: rig.pairs(both))
    assert {each.rule: each.details["rows"] for each in run.findings} == {"cut-text": [1], "identical-pair": [2]}


def test_a_row_that_just_fits_and_plain_text():
    row = [{"input": "Door?", "output": LONG}]
    tokens = rig.sft(row, 256)[0][0].shape[-1]
    untouched(lambda: items(rig.sft(row, tokens)))
    assert proof.guarded(lambda: rig.sft(row, tokens - 1)).rules == ["cut-text"]
    untouched(lambda: items(rig.sft([{"input": LONG}], 8, output_key=None, pretrain_mode=True)))


def test_a_tokenizer_without_eos():
    action = lambda: items(rig.sft(ANSWERED[:2], tokenizer=vocabularies.changed(eos_token=None)))  # noqa: E731
    assert prove(action, "stop-token", "raise", "no EOS token").bare.is_a(TypeError)


def model_with(tokenizer):
    return {"model__model_name_or_path": vocabularies.saved_with_model(tokenizer)}


@RUNS_HERE
def test_a_template_that_ends_its_turns_on_another_token():
    template = proof.tokenizer().chat_template.replace("<|im_end|>", "<repo_name>")
    flags = {"data__apply_chat_template": True, "data__multiturn": True, "data__max_len": 96}
    flags |= model_with(vocabularies.changed(chat_template=template))
    action = training("sft", [{"input": chat("Tide?") + GOOD}] * 4, **flags)
    prove(action, "stop-token", "warn", "answers end with '<repo_name>'")


@RUNS_HERE
def test_a_doubled_bos():
    doubled = "<|im_start|>" * 2
    prove(training("dpo", [pair(f"{doubled}Door?")] * 4), "doubled-bos", "warn", "8 of 8 rows")
    data = [row | {"input": doubled + row["input"]} for row in rows(size=4)]
    assert proof.guarded(in_one_process(data)).rules == ["doubled-bos"]


@RUNS_HERE
@pytest.mark.parametrize("place", ["__next__", "fit"])
def test_an_id_beyond_the_embedding(place, tmp_path):
    flags = {"data__output_key": "output", **model_with(vocabularies.extended())}
    first = training("sft", [{"input": "Door?", "output": "<map>"}] * 4, **flags)
    held_out = checking.write_jsonl(tmp_path / "eval.jsonl", [{"input": "Door?", "output": "<map>"}] * 4)
    late = training("sft", ANSWERED[:4], eval__dataset=held_out, **flags)
    assert prove(late if place == "fit" else first, "unknown-token", "raise", "'<map>'", place).bare.is_a(IndexError)


@RUNS_HERE
@pytest.mark.processes
def test_check_ends_a_command_before_its_first_step(tmp_path):
    data = [pair(f"Door {number}?") for number in range(8)] + [pair(LONG), pair(chosen="a", rejected="a")]
    flags = {"ds__zero_stage": 2, "ckpt__save_steps": 1, "ckpt__path": tmp_path / "checkpoints"}
    done, outcome = checking.command("-m", cpu_cli.__name__, *cpu_cli.arguments("dpo", data, tmp_path, flags))
    assert (done.returncode, outcome["rows"], outcome["steps"]) == (0, 10, 2), done.stderr
    assert (
        outcome["lost"] == {"dropped-rows": 1, "identical-pair": 1} and checking.taught(outcome) == " left <|im_end|>"
    )
    assert not list(tmp_path.glob("*/*"))
