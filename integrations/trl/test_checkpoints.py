"""What a real Trainer saves is loaded again in the usual way, and compared with what it trained."""

import contextlib
import os
import shutil
import tempfile
import threading
from pathlib import Path
from unittest import mock

import pytest
import safetensors.torch
import torch
import transformers

from integrations import proof, team
from integrations.proof import long_tail, needs, prove, untouched
from integrations.spoiling import cut, rewritten
from integrations.trl import rig

ROWS = [{"text": f"Door {number} is on the left"} for number in range(8)]
SAVES = {"max_steps": 4, "save_strategy": "steps", "save_steps": 2}
IDS = torch.arange(100, 108)[None]
WITH_PEFT = needs(rig.HAS_PEFT, "PEFT in its environment")
RULE = "bad-checkpoint"


def with_lora(model=None, **options):
    import peft

    config = peft.LoraConfig(**{"r": 2, "target_modules": ["q_proj"], "task_type": "CAUSAL_LM"} | options)
    return peft.get_peft_model(model or rig.load(), config)


def built(name, **sizes):
    """Return a function that makes a tiny model of that architecture."""
    sizes |= {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "vocab_size": len(proof.tokenizer())}
    config = transformers.AutoConfig.for_model(name, num_attention_heads=2, num_key_value_heads=2, **sizes)
    return lambda: transformers.AutoModelForCausalLM.from_config(config)


def is_faithful(folder, model):
    import peft

    if os.path.exists(f"{folder}/adapter_config.json"):
        loaded = peft.PeftModel.from_pretrained(rig.load(), folder)
    else:
        loaded = transformers.AutoModelForCausalLM.from_pretrained(folder)
    return torch.allclose(loaded.eval()(IDS).logits, model.eval()(IDS).logits, atol=1e-6)


def reloading(model, **settings):
    """An action that gives whether the last checkpoint loads as the trained model."""

    def action():
        trainer = rig.build("SFT", ROWS, model=model, **SAVES | settings)
        trainer.train()
        torch.manual_seed(0)
        return is_faithful(f"{trainer.args.output_dir}/checkpoint-4", trainer.model)

    return action


def unfrozen_norms():
    model = with_lora()
    for name, weight in model.named_parameters():
        weight.requires_grad |= "norm" in name
    return model


def head_by_hand():
    model = with_lora()
    model.base_model.model.lm_head = torch.nn.Linear(16, len(proof.tokenizer()), bias=False)
    return model


def compiled_layer():
    model = rig.load()
    model.model.layers[0].mlp = torch.compile(model.model.layers[0].mlp, backend="eager")
    return model


def compiled_in_place():
    model = rig.load()
    model.model.layers[0].mlp.compile(backend="eager")
    return model


def untied_by_hand():
    model = rig.load()
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach().clone())
    return model


@WITH_PEFT
@pytest.mark.parametrize(("model", "text"), [(unfrozen_norms, "3 of the 5"), *long_tail((head_by_hand, "1 of the 3"))])
def test_tensors_beside_an_adapter_are_named_before_the_first_step(model, text):
    shown = prove(reloading(model), RULE, "warn", f"each checkpoint will lack {text} trained", "modules_to_save")
    assert shown.bare is False and shown.messages == [RULE] and "step" not in shown.finding.details


@WITH_PEFT
def test_tensors_that_require_a_gradient_and_are_not_optimised_are_quiet():
    def action():
        model = unfrozen_norms()
        optimizer = torch.optim.AdamW([each for name, each in model.named_parameters() if "lora" in name])
        return reloading(lambda: model, given={"optimizers": (optimizer, None)})()

    assert untouched(action) is True and "holds all 2 trained tensors" in proof.summary(action)


@WITH_PEFT
def test_a_layer_that_is_compiled_and_the_fix_for_it():
    assert prove(reloading(compiled_layer), RULE, "warn", "3 of the 11 trained", "_orig_mod").bare is False
    assert untouched(reloading(compiled_in_place)) is True


@WITH_PEFT
def test_an_untied_head_is_reported_only_where_loading_loses_it():
    run = proof.guarded(reloading(untied_by_hand))
    assert run.rules == ([] if run.result else [RULE]), run


@WITH_PEFT
@pytest.mark.parametrize(
    "model",
    [
        rig.load,
        with_lora,
        lambda: with_lora(modules_to_save=["norm"]),
        *long_tail(
            lambda: with_lora(bias="all", use_dora=True),
            lambda: with_lora(target_modules=["embed_tokens", "q_proj"]),
            lambda: with_lora(modules_to_save=["embed_tokens", "lm_head"]),
            built("mixtral", num_local_experts=2, num_experts_per_tok=1),
            built("gpt_neox"),
            built("gpt2"),
        ),
    ],
)
def test_a_sound_checkpoint_is_quiet(model):
    assert untouched(reloading(model)) is True


@WITH_PEFT
@pytest.mark.parametrize(
    "method", long_tail("Lora", "IA3", "LoHa", "LoKr", "AdaLora", "PromptTuning", "PrefixTuning", "LNTuning")
)
def test_other_adapters_are_quiet(method):
    import peft

    options = {"num_virtual_tokens": 2} if "Pr" in method else {"target_modules": ["q_proj"]}
    options |= {"IA3": {"feedforward_modules": []}, "AdaLora": {"total_step": 4}}.get(method, {})
    options |= {"trainable_token_indices": [100, 101]} if method == "Lora" else {}
    options |= {"target_modules": ["norm"]} if method == "LNTuning" else {}
    config = getattr(peft, f"{method}Config")(task_type="CAUSAL_LM", **options)

    def action():
        transformers.set_seed(0)
        settings = transformers.TrainingArguments(tempfile.mkdtemp(dir=proof.SCRATCH.name), report_to=[], **SAVES)
        rows = [{"input_ids": IDS[0], "labels": IDS[0], "attention_mask": torch.ones(8)}] * 8
        trainer = transformers.Trainer(peft.get_peft_model(rig.load(), config), settings, train_dataset=rows)
        return trainer.train().training_loss

    untouched(action)


def test_the_summary_and_the_ending_name_the_checkpoint():
    report = team.report_of(team.run(rig.training("SFT", ROWS, **SAVES), evidence=False, plugins=[])[1])
    assert report["verdict"] == "clean" and "checkpoint-4 holds all 11 trained tensors" in report["verified"]


@contextlib.contextmanager
def written_as(spoil, *steps):
    """The disk, or a save without gathering, leaves other files than the trainer meant to write at these steps."""
    real = transformers.TrainerState.save_to_json

    def save(state, path):
        real(state, path)
        if state.global_step in steps:
            spoil(Path(path).parent)

    with mock.patch.object(transformers.TrainerState, "save_to_json", save):
        yield


def rotating(spoil, *steps, max_steps=3, **settings):
    """An action that saves at each step, keeps one checkpoint, and gives those that are left."""

    def action():
        trainer = rig.build(
            "SFT", ROWS, **SAVES | {"save_steps": 1, "save_total_limit": 1, "max_steps": max_steps} | settings
        )
        with written_as(spoil, *steps):
            trainer.train()
        return sorted(path.name for path in Path(trainer.args.output_dir).glob("checkpoint-*"))

    return action


@pytest.mark.parametrize(
    ("spoil", "text"),
    [
        (cut("model.safetensors"), "checkpoint-2 is torn"),
        *long_tail(
            (cut("optimizer.pt"), "optimizer.pt is cut short"),
            (rewritten(lambda _: {}), "holds no weights"),
            (rewritten(lambda tensors: {name: each[:1] for name, each in tensors.items()}), "only a part of 11"),
            (rewritten(lambda tensors: dict(list(tensors.items())[1:])), "lacks 1 of the 11"),
            (rewritten(lambda tensors: {name: each + 1 for name, each in tensors.items()}), "holds another model"),
        ),
    ],
)
def test_rotation_spares_the_last_sound_checkpoint(spoil, text):
    shown = prove(rotating(spoil, 2, 3), RULE, "fix", text, "spares checkpoint-1")
    assert (shown.bare, shown.result) == (["checkpoint-3"], ["checkpoint-1", "checkpoint-3"])


def test_it_goes_once_a_newer_one_is_sound():
    assert proof.guarded(rotating(cut("model.safetensors"), 2)).result == ["checkpoint-3"]


def test_nothing_is_spared_on_a_full_disk():
    with mock.patch.object(shutil, "disk_usage", lambda _: mock.Mock(free=1000)):
        shown = prove(rotating(cut("model.safetensors"), 2, 3), RULE, "warn", "would not fit on the disk")
    assert shown.result == ["checkpoint-3"]


class Uploads(transformers.TrainerCallback):
    def on_save(self, *_, **__):
        """For all that rlguard knows, it may add files."""


@pytest.mark.parametrize("callbacks", [[], [Uploads]])
def test_the_ending_gives_the_last_sound_one(callbacks):
    lacking = rewritten(lambda tensors: dict(list(tensors.items())[1:]))
    action = rotating(lacking, 2, 3, save_total_limit=None, given={"callbacks": callbacks})
    logs = team.run(action, evidence=False, plugins=[])[1]
    report = team.report_of(logs)
    assert report["ending"]["checkpoint"].endswith("checkpoint-1") and "holds all" not in str(report["verified"])


@WITH_PEFT
def test_an_adapter_without_tensors():
    prove(rotating(rewritten(lambda _: {}), 1, max_steps=1, model=with_lora), RULE, "warn", "holds no weights")


def saved_by_a_script(save, model=rig.load):
    def action():
        trainer = rig.build("SFT", ROWS, model=model)
        trainer.train()
        folder = Path(tempfile.mkdtemp(dir=proof.SCRATCH.name))
        save(trainer, folder)
        return {path.name: path.read_bytes() for path in folder.glob("*.safetensors")}, sorted(os.listdir(folder))

    return action


@pytest.mark.parametrize(
    "save",
    [
        lambda trainer, folder: trainer.save_model(str(folder)),
        lambda trainer, folder: trainer.model.save_pretrained(folder),
    ],
)
@needs(proof.version("accelerate") >= (1, 11), "way to train a model with a compiled layer")
def test_a_scripts_own_save(save):
    prove(saved_by_a_script(save, compiled_layer), RULE, "warn", "names that will not be loaded")
    untouched(saved_by_a_script(save))


def test_shards_and_another_precision_are_quiet():
    action = saved_by_a_script(
        lambda trainer, folder: trainer.model.bfloat16().save_pretrained(folder, max_shard_size=2000)
    )
    assert len(untouched(action)[0]) > 2


@WITH_PEFT
def test_a_merged_adapter_is_quiet():
    untouched(
        saved_by_a_script(lambda trainer, folder: trainer.model.merge_and_unload().save_pretrained(folder), with_lora)
    )


@WITH_PEFT
def test_new_tokens_whose_embedding_is_not_saved():
    def resized():
        model = rig.load("CausalLM", small)
        model.resize_token_embeddings(len(proof.tokenizer()), mean_resizing=False)
        return with_lora(model)

    def save(embeddings):
        return lambda trainer, folder: trainer.model.save_pretrained(folder, save_embedding_layers=embeddings)

    small = mock.MagicMock(__len__=lambda _: 2400, pad_token_id=2, bos_token_id=1, eos_token_id=2)
    rig.load("CausalLM", small)  # the first time draws random numbers
    prove(saved_by_a_script(save(False), resized), RULE, "warn", "has 2500 rows, and a loaded one would have 2400")
    assert RULE not in proof.guarded(saved_by_a_script(save(True), resized)).rules


@WITH_PEFT
@pytest.mark.parametrize("name", ["norms.safetensors", "norms.bin"])
def test_a_callback_that_saves_the_rest_is_quiet(name):
    class SavesNorms(transformers.TrainerCallback):
        def on_save(self, args, state, control, model, **_):
            norms = {name: each.detach() for name, each in model.named_parameters() if "norm" in name}
            save = torch.save if name.endswith(".bin") else safetensors.torch.save_file
            save(norms, f"{args.output_dir}/checkpoint-{state.global_step}/{name}")

    action = rig.training("SFT", ROWS, model=unfrozen_norms, given={"callbacks": [SavesNorms()]}, **SAVES)
    untouched(action)
    assert ("which rlguard does not unpickle" in proof.summary(action)) == name.endswith(".bin")


def test_a_save_in_the_background_is_named_as_unwatched():
    class InTheBackground(rig.classes("SFT")[0]):
        def _save(self, output_dir=None, state_dict=None):
            os.makedirs(output_dir, exist_ok=True)
            Path(output_dir, "model.safetensors").write_bytes(b"so far")
            threading.Thread(target=lambda: written.wait(), daemon=True).start()

    written = threading.Event()
    action = rig.training("SFT", ROWS, cls=InTheBackground, **SAVES)
    untouched(action)
    summary = proof.summary(action)
    written.set()
    assert "as it is saved in the background" in summary and "holds all" not in summary, summary
