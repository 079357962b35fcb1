"""What the first batches show: a doubled BOS, an id without an embedding, and labels that are all masked."""

from unittest import mock

import pytest
import torch

from integrations import proof, vocabularies
from integrations.proof import Crash, chat, prove, untouched
from integrations.trl import rig
from integrations.trl.rig import PROMPTS, VERSION, training, with_tokenizer
from rlguard.events import Tokens
from rlguard.rules import catalogue
from rlguard.rules.tokens import doubled_bos

SCORED = {"reward_funcs": rig.alternating}
ONLINE = [*rig.GROUP_TRAINERS, *["OnlineDPO"] * (VERSION >= (0, 23))]
POSITIONS = proof.needs(VERSION >= (1, 0), "position ids in a packed batch without flash attention")
SIZE = proof.SMALL_VOCABULARY


def events_of(action):
    seen = []
    spy = doubled_bos.RULE.on(Tokens)(lambda tokens: seen.append(tokens) or ())
    with mock.patch.object(catalogue, "CHECKS", [spy]):
        proof.guarded(action)
    return seen


def taught(tokens):
    rows = zip(tokens.ids, tokens.loss_mask, strict=True)
    return {tokens.tokenizer.decode([each for each, loss in zip(*row, strict=True) if loss]) for row in rows}


@pytest.mark.parametrize(
    ("name", "settings", "answers"),
    [
        ("SFT", {}, [" left"]),
        pytest.param("SFT", {"packing": True, "max_length": 32, "pad_to_multiple_of": 32}, [" left"], marks=POSITIONS),
        ("DPO", {}, [" left", " right"]),
        ("KTO", {"per_device_train_batch_size": 16}, [" left", " right"]),
        ("CPO", {}, [" left", " right"]),
        ("ORPO", {}, [" left", " right"]),
    ],
)
def test_the_event_holds_the_rows_and_their_answers(name, settings, answers):
    rows = [rig.row_for(name, "Which way" + " on" * number + "?") for number in range(8)]
    tokens = events_of(training(name, rows, max_steps=1, **settings))[0]
    assert taught(tokens) == {f"{answer}<|im_end|>" for answer in answers}
    assert all(tokens.tokenizer.decode(ids).count("Which way") == 1 for ids in tokens.ids)


@pytest.mark.parametrize("name", ONLINE)
def test_the_event_of_a_trainer_that_generates(name):
    tokens = events_of(training(name, PROMPTS, given=SCORED, max_steps=1))[0]
    prompt = [each for each, loss in zip(tokens.ids[0], tokens.loss_mask[0], strict=True) if not loss]
    assert {"prompt": tokens.tokenizer.decode(prompt)} in PROMPTS and sum(tokens.loss_mask[0]) == 3


@pytest.mark.parametrize(("size", "batches"), [(2, 8), (16, 4)])
def test_only_the_first_batches_are_read(size, batches):
    events = events_of(training("SFT", [{"text": "Go left"}] * 16, max_steps=10, per_device_train_batch_size=size))
    assert [each.last for each in events] == [False] * (batches - 1) + [True]


def test_rendered_text_gets_a_second_bos():
    llama = vocabularies.load("llama3_1")
    rows = [{"text": llama.apply_chat_template(chat("Which way?", "Left."), tokenize=False)}] * 4
    prove(
        with_tokenizer("SFT", rows, llama), "doubled-bos", "warn", "'<|begin_of_text|>' twice", "the messages instead"
    )


def test_a_prompt_with_two():
    rows = [{"prompt": "<|im_start|>" * 2 + row["prompt"]} for row in PROMPTS]
    prove(training("GRPO", rows, given=SCORED), "doubled-bos", "warn", "2 of 2 prompts", "off the start of the text")


@pytest.mark.parametrize("role", ["eos_token", "pad_token"])
def test_two_may_meet_where_bos_has_another_role(role):
    tokenizer = vocabularies.changed("qwen2_5")
    tokenizer.bos_token = getattr(tokenizer, role)
    untouched(with_tokenizer("SFT", [{"text": tokenizer.bos_token * 2 + "Go left"}] * 4, tokenizer))


def with_added(**tokens):
    return {"processing_class": vocabularies.extended(**tokens)}


@pytest.mark.parametrize("name", ["SFT", "DPO", "Reward"])
def test_a_padding_token_that_the_model_lacks(name):
    rows = [rig.row_for(name, "Which way" + " on" * number) for number in range(4)]
    action = training(name, rows, given=with_added(pad_token="[FILL]"))
    shown = prove(action, "unknown-token", "raise", f"{SIZE} ('[FILL]')", f"{SIZE} rows", "resize_token_embeddings")
    assert shown.bare.is_a(IndexError) and "; step 1" in shown.finding.message  # before the crash


def late(row):
    return rig.stream([{"text": "Go left"}] * 20 + [row] * 2)


def test_an_id_that_comes_late():
    action = training("SFT", late({"text": "Go <map>"}), given=with_added(), max_steps=11)
    assert prove(action, "unknown-token", "raise", "'<map>'", "Trainer.train").bare.is_a(IndexError)


def test_a_device_side_assert_is_explained_too():
    def model():
        model = rig.load()
        model.get_input_embeddings().register_forward_pre_hook(asserting)
        return model

    def asserting(_, arguments):
        if arguments[0].max() >= SIZE:
            raise RuntimeError("CUDA error: device-side assert triggered")

    action = training("SFT", late({"text": "Go <map>"}), given=with_added(), model=model, max_steps=11)
    assert proof.guarded(action).result.error.rule == "unknown-token"


def test_ids_from_another_tokenizer():
    rows = [{"input_ids": [200, 9000, 2]}] * 4
    prove(training("SFT", rows), "unknown-token", "raise", "the id 9000,", "did not make that id")


@pytest.mark.parametrize("name", ONLINE)
def test_a_prompt_with_such_an_id(name):
    action = training(name, [{"prompt": "See <map>"}] * 4, given=SCORED | with_added())
    assert prove(action, "unknown-token", "raise", "'<map>'").bare.is_a(IndexError)


def test_a_token_that_no_row_uses_or_that_the_user_replaces():
    class Replacing(rig.classes("SFT")[0]):
        def compute_loss(self, model, inputs, *args, **kwargs):
            known = {name: inputs[name].clamp(max=SIZE - 1) for name in ("input_ids", "labels")}
            return super().compute_loss(model, inputs | known, *args, **kwargs)

    untouched(training("SFT", [{"text": "Go left"}] * 4, given=with_added()))
    untouched(training("SFT", [{"text": "Go <map>"}] * 4, given=with_added(), cls=Replacing))


def test_another_index_error_is_left_alone():
    def loss(*_, **__):
        return torch.nn.functional.embedding(torch.tensor([5]), torch.zeros(2, 2))

    run = proof.guarded(training("SFT", [{"text": "Go left"}] * 4, given=with_added() | {"compute_loss_func": loss}))
    assert run.result.is_a(IndexError) and run.rules == []


def after_marker(word):
    def collate(rows):
        batch = proof.tokenizer().pad([{"input_ids": row["input_ids"]} for row in rows], return_tensors="pt")
        found = (batch["input_ids"] == proof.tokenizer().encode(word)[0]).cumsum(1) > 0
        return {**batch, "labels": batch["input_ids"].where(found, -100)}

    return collate


def test_a_collator_whose_marker_never_occurs():
    rows = [{"text": "Ask me this and get that"}] * 4
    action = training("SFT", rows, given={"data_collator": after_marker("and")}, max_steps=12)
    shown = prove(action, "no-loss-tokens", "warn", "2 of 2 rows in a batch", "the data_collator masks all")
    assert not shown.bare.moved and shown.messages == ["no-loss-tokens"]
    untouched(training("SFT", rows, given={"data_collator": after_marker(" and")}))


def test_a_torch_dataset_without_labels():
    class Rows(torch.utils.data.Dataset):
        def __len__(self):
            return 4

        def __getitem__(self, row):
            return {"input_ids": [200, 201, 2], "labels": [-100] * 3}

    def action():
        trainer = rig.build("SFT", [{"text": "Go left"}])
        trainer.train_dataset = Rows()
        return rig.finish(trainer)

    assert not isinstance(prove(action, "no-loss-tokens", "warn", "the dataset masks all").bare, Crash)


@proof.needs(rig.HAS_PEFT, "PEFT in its environment")
def test_a_new_token_under_lora_is_to_be_trained_too():
    import peft

    rows, words = [{"text": "Go <map>"}] * 4, vocabularies.extended()
    given = {"processing_class": words}
    advice = 'modules_to_save=["embed_tokens", "lm_head"]'
    prove(training("SFT", rows, given=given | {"peft_config": rig.lora()}), "unknown-token", "raise", advice)
    assert "frozen" not in prove(training("SFT", rows, given=given), "unknown-token", "raise").finding.message

    def resized():
        model = rig.load()
        model.resize_token_embeddings(len(words))
        return model

    config = peft.LoraConfig(
        r=4, target_modules=["q_proj"], modules_to_save=["embed_tokens", "lm_head"], task_type="CAUSAL_LM"
    )
    trainer = rig.build("SFT", rows, model=resized, given=given | {"peft_config": config})
    token = torch.tensor(words.convert_tokens_to_ids("<map>"))
    before = trainer.model.get_input_embeddings()(token).clone()
    trainer.train()
    assert not trainer.model.get_input_embeddings()(token).equal(before)
