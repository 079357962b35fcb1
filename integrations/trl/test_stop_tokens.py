"""A model that cannot learn to stop, and the healthy runs that look like one."""

import pytest
import torch
import transformers

from integrations import proof, vocabularies
from integrations.proof import Crash, chat, needs, prove, untouched
from integrations.trl import rig
from integrations.trl.rig import HAS_PEFT, LONG, PROMPTS, VERSION, training, with_tokenizer

TEXTS = [{"text": "The way is left"}] * 4
CHATS = [{"messages": chat("Which way?", "Go left" + " on" * number)} for number in range(4)]
ANSWERED = [{"prompt": "Which way?", "completion": " Go left" + " on" * number} for number in range(4)]


def masking_padding(tokenizer):
    return {"data_collator": transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)}


def tokenised(answers, stop=(), taught=()):
    """`stop` ends each row and `taught` is its label."""
    prompt = [100, 101, 102]
    return [{"input_ids": [*prompt, *each, *stop], "labels": [-100] * 3 + [*each, *taught]} for each in answers]


@pytest.mark.parametrize("rows", [TEXTS, CHATS[:1] * 4], ids=["text", "chats"])
def test_eos_is_masked_as_padding(rows):
    action = training("SFT", rows, given=masking_padding(proof.tokenizer()))
    shown = prove(action, "stop-token", "warn", "'<|im_end|>' is masked", "also the padding token", "pad_token")
    assert shown.messages == ["stop-token"] and "left" not in shown.finding.message


def test_that_collator_with_a_padding_token_of_its_own():
    qwen = vocabularies.load("qwen2_5")
    untouched(with_tokenizer("SFT", TEXTS, qwen, masking_padding(qwen)))


def test_the_template_marks_the_answer_without_its_end():
    template = (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.role == 'assistant' %}{% generation %}{{ m.content }}"
        "{% endgeneration %}{% else %}{{ m.content }}{% endif %}<|im_end|>\n{% endfor %}"
    )
    given = {"processing_class": vocabularies.changed(chat_template=template)}
    action = training("SFT", CHATS, given=given, assistant_only_loss=True)
    prove(action, "stop-token", "warn", "is masked", "{% generation %} block")


@pytest.mark.parametrize("packing", [False, pytest.param(True, marks=rig.PACKS_MASKS)])
def test_every_answer_is_cut(packing):
    rows = [{"prompt": "Tell me:", "completion": LONG}] * 4
    shown = prove(training("SFT", rows, max_length=16, packing=packing), "stop-token", "warn", "none of the 4 rows")
    assert shown.messages == ["cut-text"] and shown.finding.details["explained_by"] == "cut-text"


def test_rows_that_are_all_cut_after_a_whole_turn():
    rows = [{"messages": chat("Hi", "Hello", "More?", LONG)}] * 4
    assert proof.guarded(training("SFT", rows, max_length=72)).rules == ["cut-text"]


def test_answers_without_a_stop_token():
    rows = tokenised([[200] * length for length in (2, 3, 4, 5)])
    prove(training("SFT", rows), "stop-token", "warn", "the 4 answers so far", "they end without '<|im_end|>'")


def test_the_longest_rows_of_sorted_data_were_cut_by_their_owner():
    class InOrder(rig.classes("SFT")[0]):
        def _get_train_sampler(self, *_):
            return torch.utils.data.SequentialSampler(self.train_dataset)

    eos = [proof.tokenizer().eos_token_id]
    rows = tokenised([[200] * 9] * 16) + tokenised([[200] * 3] * 4, eos, eos)
    untouched(training("SFT", rows, cls=InOrder, max_steps=2, per_device_train_batch_size=10))
    untouched(training("SFT", rows, cls=InOrder, max_steps=3, per_device_train_batch_size=8))


def test_a_label_of_one_token_and_plain_text_need_none():
    untouched(training("SFT", tokenised([[200], [201]] * 2, [proof.tokenizer().eos_token_id], [-100])))
    untouched(training("SFT", [{"input_ids": [200] * length} for length in (3, 4, 5, 6)]))


def test_a_base_models_eos_is_not_what_its_template_ends_with():
    base = vocabularies.changed("qwen2_5", eos_token="<|endoftext|>")
    phrases = "answers end with '<|im_end|>'", "end at '<|endoftext|>'", "eos_token in the SFTConfig"
    if VERSION >= (1, 20):
        proof.fixed_upstream(with_tokenizer("SFT", CHATS, base), "stop-token for a base model's template")
    else:
        prove(with_tokenizer("SFT", CHATS, base), "stop-token", "warn", *phrases)

    def declares_both():
        model = rig.load("CausalLM", base)
        model.generation_config.eos_token_id = base.convert_tokens_to_ids(["<|endoftext|>", "<|im_end|>"])
        return model

    untouched(with_tokenizer("SFT", CHATS, base, model=declares_both))
    mended = with_tokenizer(
        "SFT", CHATS, vocabularies.changed("qwen2_5", eos_token="<|endoftext|>"), eos_token="<|im_end|>"
    )
    assert proof.guarded(mended).rules == []


def with_head(change):
    def make():
        model = rig.load()
        model.config.tie_word_embeddings = False
        model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.lm_head.weight) + 0.5)
        change(model.lm_head.weight.data)
        return model

    return make


def reserved(rows):
    rows[1:17] = rows[1] + 1e-3 * torch.randn_like(rows[1:17])


def resized(rows):
    rows[proof.tokenizer().eos_token_id] = rows.mean(dim=0)


@needs(HAS_PEFT, "peft beside it")
@pytest.mark.parametrize("change", [reserved, resized])
def test_an_untrained_row_under_a_frozen_head(change):
    action = lambda: training("SFT", ANSWERED, model=with_head(change), given={"peft_config": rig.lora()})()  # noqa: E731
    prove(action, "stop-token", "warn", "'<|im_end|>' can never become the likeliest", 'modules_to_save=["lm_head"]')


@needs(HAS_PEFT, "peft beside it")
@pytest.mark.parametrize(("change", "saved"), [(reserved, ["lm_head"]), (len, None)])
def test_a_head_that_is_trained_or_knows_the_token(change, saved):
    def action():
        lora = rig.lora()
        lora.modules_to_save = saved
        return training("SFT", ANSWERED, model=with_head(change), given={"peft_config": lora})()

    untouched(action)


@pytest.mark.parametrize(
    ("name", "rows", "given"),
    [("SFT", ANSWERED, {}), ("DPO", [rig.pair()] * 4, {}), ("GRPO", PROMPTS, {"reward_funcs": rig.alternating})],
)
def test_a_tokenizer_without_eos(name, rows, given):
    given = given | {"processing_class": vocabularies.changed(eos_token=None)}
    assert isinstance(prove(training(name, rows, given=given), "stop-token", "raise", "no EOS token").bare, Crash)


def test_another_crash_is_not_put_down_to_a_missing_eos():
    given = {"processing_class": vocabularies.changed(eos_token=None), "compute_loss_func": lambda *_, **__: None + 1}
    run = proof.guarded(training("SFT", [{"input_ids": [200, 201]}] * 4, given=given))
    assert run.result.is_a(TypeError) and run.rules == []


END = 3


def ending_on_its_own_token(**kwargs):
    def model():
        model = rig.load()
        model.generation_config.eos_token_id = [END, proof.tokenizer().eos_token_id]
        return model

    bias = {"sequence_bias": [[[END], 12.0]]}
    return training(
        "GRPO", PROMPTS, model=model, given={"reward_funcs": rig.alternating}, generation_kwargs=bias | kwargs
    )


def test_rollouts_run_past_the_models_own_stop_token():
    if VERSION >= (1, 20):
        proof.fixed_upstream(ending_on_its_own_token(), "stop-token for a model's second EOS", allow=["frozen-weights"])
    else:
        prove(
            ending_on_its_own_token(), "stop-token", "warn", "go on after '<repo_name>'", "stops only at '<|im_end|>'"
        )


def test_stop_tokens_that_the_user_has_chosen():
    untouched(ending_on_its_own_token(eos_token_id=proof.tokenizer().eos_token_id), allow=["frozen-weights"])
