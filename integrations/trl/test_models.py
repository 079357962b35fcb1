"""The reference model, and the heads of reward models."""

import math

import pytest
import torch
import transformers

from integrations import proof
from integrations.proof import needs, prove, untouched
from integrations.trl import rig
from integrations.trl.rig import PROMPTS, VERSION, pair

WITH_PEFT = needs(rig.HAS_PEFT, "peft in its test environment")
PAIRS = [pair(f"Door {number}?") for number in range(4)]


def dpo(models, **settings):
    """`models` makes the policy and the reference."""

    def action():
        torch.manual_seed(0)
        policy, reference = models()
        return rig.finish(rig.build("DPO", PAIRS, model=lambda: policy, given={"ref_model": reference}, **settings))

    return action


def on_the_same_memory():
    policy, reference = rig.load(), rig.load()
    reference.load_state_dict(policy.state_dict(), assign=True)
    return policy, reference


def test_a_reference_on_the_policys_own_tensors():
    shown = prove(dpo(on_the_same_memory), "shared-reference", "warn", "load the reference separately")
    assert shown.bare.moved and shown.bare.losses == pytest.approx([math.log(2)] * 2, abs=1e-4)
    untouched(dpo(on_the_same_memory, precompute_ref_log_probs=True))


@WITH_PEFT
def test_the_base_that_peft_changed_in_place():
    import peft

    def models():
        base = rig.load()
        return peft.get_peft_model(base, rig.lora()), base

    prove(dpo(models), "shared-reference", "warn", "lora_A", "give no ref_model")
    assert untouched(dpo(lambda: (models()[0], None))).moved


def test_a_reference_that_is_a_copy_or_shares_a_frozen_layer():
    def models():
        policy, reference = rig.load(), rig.load()
        reference.model.layers = policy.model.layers.requires_grad_(False)
        return policy, reference

    assert untouched(dpo(lambda: (rig.load(), rig.load()))).moved and untouched(dpo(models)).moved


def classifier(trained, labels=1):
    folder = proof.model_folder("SequenceClassification" if trained else "CausalLM")
    torch.manual_seed(1)
    return transformers.AutoModelForSequenceClassification.from_pretrained(folder, num_labels=labels)


def scored_by(model):
    def action():
        given = {"reward_funcs": model(), "reward_processing_classes": proof.tokenizer()}
        return rig.finish(rig.build("GRPO", PROMPTS, given=given))

    return action


@pytest.mark.parametrize("model", [lambda: classifier(False), lambda: classifier(False).bfloat16()])
def test_a_reward_model_whose_head_was_not_in_its_checkpoint(model):
    prove(scored_by(model), "reward-head", "warn", "scores with a random head", "'score'")


def test_a_head_that_was_loaded_then_or_later():
    def loaded_later():
        model = classifier(False)
        model.load_state_dict(classifier(True).state_dict())
        return model

    assert untouched(scored_by(lambda: classifier(True))).moved and untouched(scored_by(loaded_later)).moved


def test_a_classifier_with_two_outputs(tmp_path):
    classifier(False, labels=2).save_pretrained(tmp_path)
    action = scored_by(lambda: transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path))
    prove(action, "reward-head", "warn", "2 outputs", "num_labels=1")


def reward_training(model, **settings):
    return rig.training("Reward", [rig.row_for("Reward")] * 4, model=model, **settings)


def test_a_new_head_that_is_trained_or_frozen():
    def frozen():
        model = classifier(False)
        model.score.requires_grad_(False)
        return model

    assert untouched(reward_training(lambda: classifier(False))).moved
    prove(reward_training(frozen), "reward-head", "warn", "new head is not trained", "requires_grad=True")


@WITH_PEFT
def test_a_new_head_under_lora():
    import peft

    def under_lora(trained, task):
        return reward_training(lambda: peft.get_peft_model(classifier(trained), rig.lora(task)))

    prove(under_lora(False, None), "reward-head", "warn", "saved without it", "SEQ_CLS")
    assert untouched(under_lora(False, "SEQ_CLS")).moved and untouched(under_lora(True, None)).moved


@needs(VERSION < (0, 24), "RewardTrainer that accepts two outputs")
def test_training_a_head_with_two_outputs():
    prove(reward_training(lambda: classifier(False, labels=2)), "reward-head", "warn", "2 outputs")
