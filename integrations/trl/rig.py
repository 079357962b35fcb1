"""Real TRL trainers on a tiny random model."""

import dataclasses
import importlib
import importlib.util
import itertools
import math
import tempfile

import torch
import transformers
import trl
from datasets import Dataset

from integrations import proof

VERSION = proof.version("trl")
TRANSFORMERS = proof.version("transformers")
HAS_PEFT = importlib.util.find_spec("peft") is not None
GROUP_TRAINERS = ["GRPO", "RLOO"] if VERSION >= (0, 22) else ["GRPO"]
PACKS_MASKS = proof.needs(VERSION >= (0, 20), "loss mask in packed rows")
PROMPTS = [{"prompt": f"Name {number} rivers:"} for number in range(8)]
ONE_EPOCH = {"max_steps": -1, "num_train_epochs": 1}
LONG = " over the time" * 20
_EXPERIMENTAL = {"OnlineDPO": "online_dpo", "CPO": "cpo", "ORPO": "orpo", "SDPO": "sdpo", "PRM": "prm"}


def pair(prompt="Which way?", chosen=" left", rejected=" right"):
    return {"prompt": prompt, "chosen": chosen, "rejected": rejected}


def row_for(name, prompt="Which way?"):
    if name == "SFT":
        return {"prompt": prompt, "completion": " left"}
    if name == "Reward" and VERSION < (0, 24):  # there it ignores a prompt column
        return {"chosen": f"{prompt} left", "rejected": f"{prompt} right"}
    return pair(prompt)


def alternating(completions, **_):
    return [float(row % 2) for row in range(len(completions))]


def constant(completions, **_):
    return [1.0] * len(completions)


def returning(rewards):
    def score(**_):
        return rewards

    return score


def classes(name):
    experimental = name in _EXPERIMENTAL and VERSION >= (0, 26)
    module = importlib.import_module(f"trl.experimental.{_EXPERIMENTAL[name]}") if experimental else trl
    return getattr(module, f"{name}Trainer"), getattr(module, f"{name}Config")


def load(head="CausalLM", *tokenizer):
    return getattr(transformers, f"AutoModelFor{head}").from_pretrained(proof.model_folder(head, *tokenizer))


def build(name, rows, *, given=None, cls=None, model=None, **settings):
    """`given` holds the trainer's own arguments, and `settings` those of its config. `model` makes the model."""
    trainer_class, config_class = classes(name)
    defaults = {
        "output_dir": tempfile.mkdtemp(dir=proof.SCRATCH.name),
        "use_cpu": True,
        "bf16": False,
        "report_to": "none",
        "save_strategy": "no",
        "disable_tqdm": True,
        "gradient_checkpointing": False,
        "logging_steps": 1,
        "max_steps": 2,
        "per_device_train_batch_size": 2,
        "learning_rate": 1e-2,
        "lr_scheduler_type": "constant",
    }
    if name in ("GRPO", "RLOO", "SDPO"):
        defaults |= {"num_generations": 2, "max_completion_length": 3}
    if name == "OnlineDPO":
        defaults |= {"max_new_tokens": 3, "max_length": 64}
    if name in ("CPO", "ORPO", "KTO"):
        defaults |= {"remove_unused_columns": False}
    fields = {field.name for field in dataclasses.fields(config_class)}
    if settings.get("max_length") and "max_prompt_length" in fields:
        defaults |= {"max_prompt_length": settings["max_length"] // 2}
    if "truncation_mode" in fields:
        defaults |= {"truncation_mode": "keep_start"}  # older releases default to keep_end
    head = {"Reward": "SequenceClassification", "PRM": "TokenClassification"}.get(name, "CausalLM")
    transformers.set_seed(0)
    return (cls or trainer_class)(
        model=model() if model else load(head),
        args=config_class(**defaults | settings),
        train_dataset=Dataset.from_list(rows) if isinstance(rows, list) else rows,
        **{"processing_class": proof.tokenizer()} | (given or {}),
    )


@dataclasses.dataclass
class Run:
    steps: int
    rows: int | None
    losses: list
    weights: torch.Tensor
    moved: bool

    @property
    def finite(self):
        return bool(self.weights.isfinite().all())


def weights(trainer):
    return weights_of(trainer.model)


def weights_of(model):
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


def finish(trainer):
    before = weights(trainer)
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    rows = len(trainer.train_dataset) if hasattr(trainer.train_dataset, "__len__") else None
    return Run(trainer.state.global_step, rows, losses, weights(trainer), not before.equal(weights(trainer)))


def training(name, rows, **settings):
    """An action for integrations.proof. `rows` may be a function, for a stream."""
    return lambda: finish(build(name, rows() if callable(rows) else rows, **settings))


def with_tokenizer(name, rows, tokenizer, given=None, **settings):
    """`training`, on a model that was made for that tokenizer."""
    head = "SequenceClassification" if name == "Reward" else "CausalLM"
    given = {"processing_class": tokenizer} | (given or {})
    return training(name, rows, given=given, **{"model": lambda: load(head, tokenizer)} | settings)


def scored(name, rewards, *, group=4, **settings):
    """One step on the first prompts, with these rewards or reward functions."""
    functions = rewards if callable(rewards) or callable((rewards or [0])[0]) else returning(rewards)
    sizes = {"max_steps": 1, "per_device_train_batch_size": group, "num_generations": group}
    return training(name, PROMPTS, given={"reward_funcs": functions}, **sizes | settings)


def advantages(name, functions, *, group=4, rows=4, **settings):
    """Those of one generation batch, in the order of the rewards."""
    sizes = {"per_device_train_batch_size": rows, "num_generations": group}
    return advantages_of(build(name, PROMPTS, given={"reward_funcs": functions}, **sizes | settings), rows)


def advantages_of(trainer, rows):
    trainer.model.train()
    batch = [dict(PROMPTS[row // trainer.num_generations]) for row in range(rows)]
    return trainer._generate_and_score_completions(batch)["advantages"]


def lora(task="CAUSAL_LM"):
    import peft

    return peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], task_type=task)


def spoiled(*passes, head="CausalLM", by=math.nan):
    """Makes a model with a bad gradient in these backward passes, counted from 1."""

    def make():
        model, calls = load(head), itertools.count(1)
        model.model.norm.weight.register_hook(lambda gradient: gradient * by if next(calls) in passes else gradient)
        return model

    return make


def stream(rows):
    return lambda: Dataset.from_list(rows).to_iterable_dataset()
