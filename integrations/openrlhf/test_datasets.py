import pytest
import torch
from openrlhf import datasets as openrlhf_datasets
from openrlhf.datasets import PromptDataset, RewardDataset

from integrations import proof
from integrations.openrlhf import rig
from integrations.openrlhf.rig import LONG, MAX_LEN, items, pair, pairs, sft
from integrations.proof import chat, needs, prove, untouched

ANSWERED = {"input": "Which way?", "output": " left"}


def multiturn(*chats, length=96):
    return lambda: items(sft([{"input": each} for each in chats], length, chat=True, output_key=None, multiturn=True))


def pretraining(*texts):
    return sft([{"input": text} for text in texts], output_key=None, pretrain_mode=True)


def prompts(*texts, **options):
    table = rig.table([{"input": text} for text in texts])
    return lambda: PromptDataset(table, proof.tokenizer(), rig.strategy(input_key="input"), **options).prompts


@pytest.mark.parametrize(
    "action",
    [
        lambda: items(sft([ANSWERED, ANSWERED | {"output": LONG}], 96)),
        lambda: items(sft([ANSWERED], 96, chat=True)),
        lambda: items(sft([{"input": 7, "output": "seven"}], input_template="Spell {}:")),
        lambda: items(pretraining("one two", LONG)),
        multiturn(chat("Hi", "Hello", "Bye", "Bye")),
        prompts("Hi", "", input_template="User: {}"),
        prompts(chat("Hi")),
    ],
)
def test_healthy_datasets(action):
    assert untouched(action)


@pytest.mark.parametrize(
    ("action", "phrase"),
    [
        (lambda: items(pairs([pair(), pair(LONG)], is_dpo=True)), f"too long for {MAX_LEN}=32"),
        (lambda: items(pairs([pair(), pair(None)])), "the prompt is null"),
        (lambda: items(sft([ANSWERED, ANSWERED | {"input": LONG}])), f"too long for {MAX_LEN}=32"),
        (lambda: items(sft([ANSWERED, ANSWERED | {"output": None}])), "the answer is empty or null"),
        (multiturn(chat("Hi", "Hello"), chat("Hi", "Hello", LONG * 2, "So")), "before the last turn"),
    ],
)
def test_dropped_rows_with_their_reason(action, phrase):
    assert len(prove(action, "dropped-rows", "warn", "1 of 2", "row 1", phrase).bare) == 1


def test_sft_without_an_output_key_loses_everything():
    assert (
        prove(lambda: len(sft([ANSWERED] * 2, output_key=None)), "empty-dataset", "warn", "output_key is not set").bare
        == 0
    )


@pytest.mark.parametrize("build", [pairs, sft])
def test_no_rows_in_gives_an_empty_dataset(build):
    nothing = rig.table([pair() | ANSWERED]).select([])
    shown = prove(lambda: len(build(nothing)), "empty-dataset", "fix")
    assert isinstance(shown.bare, proof.Crash)
    assert shown.result == 0


@pytest.mark.parametrize(
    ("action", "phrases"),
    [
        (lambda: items(pairs([pair(), pair(chosen=None)])), ["'chosen' is null", "row 1"]),
        (lambda: items(pairs([pair(), pair(None)], is_dpo=True)), ["'prompt' is null", "row 1"]),
        (lambda: items(pairs([pair(chosen=chat("a"), rejected=chat("b"))], prompt_key=None)), ["apply_chat_template"]),
        (
            lambda: items(pairs([pair(chosen=chat("a"), rejected=chat(None))], prompt_key=None, chat=True)),
            ["'rejected'"],
        ),
        (lambda: items(pairs([pair()], prompt_key="question")), ["no column 'question'", "'prompt', 'chosen'"]),
        (lambda: items(sft([ANSWERED | {"output": 7}])), ["'output' has the type int"]),
    ],
)
def test_malformed_rows_that_crash(action, phrases):
    assert isinstance(prove(action, "malformed-row", "raise", *phrases).bare, proof.Crash)


@pytest.mark.parametrize(
    "action",
    [
        prompts("Hi", None, input_template="User: {}"),
        lambda: sft([ANSWERED, ANSWERED | {"input": None}], input_template="User: {}").prompts[:],
        lambda: pairs([pair(), pair(None)], input_template="User: {}").prompts[:],
    ],
)
def test_a_null_prompt_would_be_trained_on(action):
    assert prove(action, "malformed-row", "raise", "row 1").bare[1] == "User: None"


def test_a_subclass_that_copes_with_nulls():
    class Lenient(RewardDataset):
        def process_data(self, row):
            return super().process_data(dict(row, chosen=row["chosen"] or " none"))

    assert len(untouched(lambda: items(pairs([pair(), pair(chosen=None)], cls=Lenient)))) == 2


def test_turns_with_the_role_gpt():
    gpt = [*chat("Hi"), {"role": "gpt", "content": "Hello"}]
    shown = prove(multiturn(chat("Hi", "Hello"), gpt), "no-loss-tokens", "warn", "row 1", "'user', 'gpt'")
    assert not shown.bare[1][2].any()
    prove(multiturn(gpt, gpt), "no-loss-tokens", "raise", "2 of 2")


def test_an_empty_text_in_pretraining():
    def ids():
        dataset = pretraining("", "one two")
        return dataset.collate_fn(items(dataset))[0]

    if proof.version("transformers") >= (5, 15):  # its tokenizers return integers for an empty text too
        assert prove(ids, "no-loss-tokens", "warn", "row 0").result.dtype == torch.int64
        return
    shown = prove(ids, "dtype-mismatch", "fix")
    assert (shown.bare.dtype, shown.result.dtype) == (torch.float32, torch.int64)
    assert shown.result.tolist() == shown.bare.tolist()
    assert [finding.rule for finding in shown.findings] == ["no-loss-tokens", "dtype-mismatch"]


def test_zero_pad_sequences():
    def padding(*rows):
        return lambda: openrlhf_datasets.reward_dataset.zero_pad_sequences(list(rows))

    assert prove(padding(), "empty-batch", "raise").bare.is_a(ValueError)
    shown = prove(padding(torch.tensor([[1]]), torch.tensor([[]])), "dtype-mismatch", "fix", "row 1")
    assert (shown.bare.dtype, shown.result.dtype) == (torch.float32, torch.int64)
    untouched(padding(torch.tensor([[1]]), torch.tensor([[0.5, 2.0]])))
    untouched(padding(torch.tensor([[1]]), torch.zeros(1, 0).long()))


@needs(rig.HAS_KTO, "KTO")
def test_long_prompts_in_kto():
    rows = [ANSWERED | {"label": 1}, ANSWERED | {"input": LONG, "label": 0}]
    assert prove(lambda: len(rig.unpaired(rows)), "dropped-rows", "warn", "row 1").bare == 1


def test_fewer_ppo_prompts_than_a_rollout_batch():
    from openrlhf.utils.deepspeed import DeepspeedStrategy

    def batches(size):
        dataset = PromptDataset(rig.table([ANSWERED] * size), proof.tokenizer(), rig.strategy(input_key="input"))
        return len(DeepspeedStrategy.setup_dataloader(None, dataset, 4, sampler=range(size)))

    assert prove(lambda: batches(3), "zero-steps", "raise", "3 rows").bare == 0
    assert untouched(lambda: batches(4)) == 1
