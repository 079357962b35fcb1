"""A transformers.Trainer that is not TRL's gets the token rules if it trains a language model, and none otherwise."""

import pytest
import torch
import transformers
from transformers import DataCollatorForLanguageModeling, DataCollatorWithFlattening, default_data_collator

from integrations import checking, proof, team, vocabularies
from integrations.tools import triples
from integrations.trl import plain, rig
from integrations.trl.plain import rows, training


def masks_padding(**options):
    return {"data_collator": DataCollatorForLanguageModeling(proof.tokenizer(), **{"mlm": False} | options)}


def chunks():
    """Cut one long text into equal pieces, as for pre-training."""
    ids = proof.tokenizer().encode(" ".join(answer for _, answer, _ in triples()))
    return [{"input_ids": ids[at : at + 16]} for at in range(0, len(ids) - 16, 16)]


HEALTHY = {
    "chats": lambda: training(rows()),
    "accumulation": lambda: training(rows(), gradient_accumulation_steps=3),
    "no padding": lambda: training(rows(), given={"data_collator": DataCollatorWithFlattening()}),
    "pieces of plain text": lambda: training(chunks(), given=masks_padding()),
    "a few empty answers": lambda: training(rows((p, a * (n > 5), r) for n, (p, a, r) in enumerate(triples()))),
    "the tokenizer in the collator": lambda: training(rows(), given={"processing_class": None}),
}


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_run(name):
    proof.untouched(action := HEALTHY[name]())
    report = team.report_of(team.run(action, plugins=None)[1])
    assert list(report["watched"]) == ["batches", "steps"]
    assert [each["parts"] for each in report["unwatched"]] == [("datasets",)]


def test_without_a_tokenizer_the_summary_says_what_is_not_checked():
    labelled = [row | {"labels": row["input_ids"]} for row in chunks()]
    action = training(labelled, given={"processing_class": None, "data_collator": default_data_collator})
    proof.untouched(action)
    assert "it has no processing_class, so its special tokens are not checked" in proof.summary(action)


def test_a_stop_token_that_the_collator_masks():
    action = training(rows(labelled=False), given=masks_padding() | {"processing_class": None})
    proof.prove(action, "stop-token", "warn", "it is also the padding token", "give the tokenizer a pad_token")


def test_a_stop_token_that_the_labels_mask_is_not_blamed_on_the_collator():
    masked = [row | {"labels": [*row["labels"][:-1], -100]} for row in rows()]
    proof.prove(training(masked), "stop-token", "warn", "the loss mask that the dataset makes")


def test_no_stop_token():
    proof.prove(training(rows(end="")), "stop-token", "warn", "they end without '<|im_end|>'")


def test_rows_that_the_script_has_cut():
    proof.prove(training(rows(triples(long_answers=1))), "stop-token", "warn", "Each of these rows has 64 tokens")


def test_prompts_that_leave_no_room():
    proof.prove(training(rows(triples(long_prompts=1))), "no-loss-tokens", "warn", "No row is longer than their 64")


def test_a_doubled_bos():
    tokenizer = vocabularies.load("llama3_1")
    twice = [{"input_ids": tokenizer.encode(f"{tokenizer.bos_token}Go {'on ' * number}")} for number in range(4)]
    given = {"processing_class": tokenizer, "data_collator": DataCollatorForLanguageModeling(tokenizer, mlm=False)}
    action = training(twice, lambda: rig.load("CausalLM", tokenizer), given=given)
    proof.prove(action, "doubled-bos", "warn", "add_special_tokens=False")


@pytest.mark.parametrize("place", [0, 23], ids=["early", "late"])
def test_a_token_that_the_model_lacks(place):
    class InOrder(transformers.Trainer):
        def _get_train_sampler(self, *_):
            return torch.utils.data.SequentialSampler(self.train_dataset)

    tokenizer, made = vocabularies.extended(), rows()
    made[place]["input_ids"][3] = len(tokenizer) - 1
    action = training(made, cls=InOrder, given={"processing_class": tokenizer})
    assert proof.prove(action, "unknown-token", "raise", "'<map>'").bare.is_a(IndexError)


def test_a_stream_that_has_been_filtered_empty():
    empty = rig.stream(rows())().filter(lambda _: False)
    action = training(empty, max_steps=2, accelerator_config={"dispatch_batches": False})
    proof.prove(action, "zero-steps", "raise", "did not fill one batch", "lower per_device_train_batch_size, or add")


def test_own_rules_and_metrics():
    class Keeping(transformers.Trainer):
        def log(self, logs, *more):
            super().log(logs, *more)
            logged.update(logs)

    logged = {}
    _, logs = team.run(training(rows(), cls=Keeping))
    team.assert_fields_are_as_documented(logs, "trl", "offline", lacking=["dataset_size"])
    assert logged["rlguard/acme/system-prompt"] == 8


@pytest.mark.processes
def test_check_on_a_script_that_never_imports_trl():
    _, outcome = checking.command("-m", plain.__name__)
    assert (outcome["result"], outcome["rows_counted"], outcome["steps"]) == ("ready", False, 12)
    assert [each["rule"] for each in outcome["findings"]] == ["no-loss-tokens"] and not checking.taught(outcome)


def tiny(kind, config, **settings):
    return lambda: getattr(transformers, kind)(getattr(transformers, config)(**settings))


def other_tasks():
    """Each has what a language model must not: no stop token, two BOS tokens, and rows without a label."""
    tokenizer = vocabularies.changed(mask_token="<empty_output>")
    layers = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    words = layers | {"vocab_size": len(tokenizer), "pad_token_id": tokenizer.pad_token_id}
    texts = [[tokenizer.bos_token_id] * 2 + tokenizer.encode(answer) for _, answer, _ in triples()]
    numbers = torch.Generator().manual_seed(0)

    def task(dataset, model, collator):
        return training(dataset, model, given={"processing_class": tokenizer, "data_collator": collator})

    classes = [{"input_ids": ids, "labels": len(ids) % 2} for ids in texts]
    tags = [{"input_ids": ids, "labels": [-100] * (len(ids) - 3) + [0, 1, 0]} for ids in texts]
    halves = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16}
    halves |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2, "vocab_size": len(tokenizer)}
    halves |= {"pad_token_id": 2, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
    padding, tagging = transformers.DataCollatorWithPadding, transformers.DataCollatorForTokenClassification
    return {
        "a classifier": task(classes, tiny("BertForSequenceClassification", "BertConfig", **words), padding(tokenizer)),
        "a decoder that classifies": task(
            classes, tiny("LlamaForSequenceClassification", "LlamaConfig", **words), padding(tokenizer)
        ),
        "a decoder that tags": task(
            tags, tiny("LlamaForTokenClassification", "LlamaConfig", **words), tagging(tokenizer)
        ),
        "a masked model": task(
            [{"input_ids": ids} for ids in texts],
            tiny("BertForMaskedLM", "BertConfig", **words),
            DataCollatorForLanguageModeling(tokenizer, mlm_probability=0.3),
        ),
        "an encoder-decoder": task(
            [{"input_ids": ids, "labels": ids} for ids in texts],
            tiny("BartForConditionalGeneration", "BartConfig", **halves),
            transformers.DataCollatorForSeq2Seq(tokenizer),
        ),
        "speech": task(
            [{"input_features": torch.randn(4, 8, generator=numbers), "labels": ids[:5]} for ids in texts],
            tiny("WhisperForConditionalGeneration", "WhisperConfig", **halves, num_mel_bins=4, max_source_positions=4),
            default_data_collator,
        ),
        "images": task(
            [{"pixel_values": torch.randn(3, 8, 8, generator=numbers), "labels": len(ids) % 2} for ids in texts],
            tiny("ViTForImageClassification", "ViTConfig", **layers, image_size=8, patch_size=4),
            default_data_collator,
        ),
    }


WITH_IDS = ["a classifier", "a decoder that classifies", "a decoder that tags", "a masked model", "an encoder-decoder"]


@pytest.mark.parametrize("name", [*WITH_IDS, "speech", "images"])
def test_a_trainer_for_something_else_is_untouched(name):
    proof.untouched(action := other_tasks()[name], quiet=True)
    summary = proof.summary(action)
    assert "0 of 12 steps skipped; weights moved" in summary
    assert ("its batches hold no token ids" in summary) == (name not in WITH_IDS)


def test_a_trainer_for_something_else_gets_the_learning_rules():
    model = tiny(
        "ViTForImageClassification",
        "ViTConfig",
        hidden_size=12,
        intermediate_size=4,
        num_hidden_layers=1,
        image_size=16,
    )
    images = [{"pixel_values": torch.full((3, 16, 16), float(each)), "labels": 1} for each in ("1", "nan", "2", "3")]
    action = training(images, model, given={"processing_class": None, "data_collator": default_data_collator})
    shown = proof.prove(action, "non-finite-step", "fix")
    assert shown.result.isfinite().all() and not shown.bare.isfinite().all()
