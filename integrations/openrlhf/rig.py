"""OpenRLHF's real datasets."""

from types import SimpleNamespace

import openrlhf.datasets
from datasets import Dataset
from openrlhf.datasets import RewardDataset, SFTDataset

from integrations import proof

VERSION = proof.version("openrlhf")
DOTTED = VERSION >= (0, 10, 4)
MAX_LEN = "--data.max_len" if DOTTED else "--max_len"
HAS_KTO = hasattr(openrlhf.datasets, "UnpairedPreferenceDataset")
LONG = " over the time" * 20


_FLAT = {
    "actor.adam.lr": "actor_learning_rate",
    "actor.model_name_or_path": "pretrain",
    "adam.lr": "learning_rate",
    "algo.advantage.estimator": "advantage_estimator",
    "algo.advantage.gamma": "gamma",
    "algo.advantage.lambd": "lambd",
    "algo.advantage.no_std_norm": "no_advantage_std_norm",
    "algo.dynamic_filtering_enable": "dynamic_filtering",
    "algo.kl.init_coef": "init_kl_coef",
    "algo.kl.target": "kl_target",
    "algo.kl.use_loss": "use_kl_loss",
    "ckpt.load_enable": "load_checkpoint",
    "ckpt.max_num": "max_ckpt_num",
    "ckpt.output_dir": "save_path",
    "ckpt.path": "ckpt_path",
    "critic.freezing_steps": "freezing_actor_steps",
    "data.prompt_dataset": "prompt_data",
    "ds.lora.rank": "lora_rank",
    "ds.lora.target_modules": "target_modules",
    "eval.dataset": "eval_dataset",
    "eval.n_samples_per_prompt": "eval_n_samples_per_prompt",
    "eval.steps": "eval_steps",
    "logger.tensorboard_dir": "use_tensorboard",
    "model.model_name_or_path": "pretrain",
    "reward.clip_range": "reward_clip_range",
    "reward.model_name_or_path": "reward_pretrain",
    "reward.remote_url": "remote_rm_url",
    "rollout.batch_size": "rollout_batch_size",
    "rollout.micro_batch_size": "micro_rollout_batch_size",
    "train.async_enable": "async_train",
    "train.batch_size": "train_batch_size",
    "train.dynamic_batch_enable": "use_dynamic_batch",
    "train.max_tokens_per_gpu": "train_max_tokens_per_gpu",
    "train.micro_batch_size": "micro_train_batch_size",
    "vllm.num_engines": "vllm_num_engines",
} | {f"{model}.num_gpus_per_node": f"{model}_num_gpus_per_node" for model in ("actor", "critic", "ref", "reward")}


def flag(dotted):
    """Spelled out here a second time, so that a test of a message does not rest on the code that it tests."""
    return f"--{dotted if DOTTED else _FLAT.get(dotted, dotted.partition('.')[2] or dotted)}"


def command_line(settings):
    """True is a bare flag, and None leaves one out."""
    given = {flag(name): value for name, value in settings.items() if value is not None}
    return [str(word) for name, value in given.items() for word in ([name] if value is True else [name, value])]


def strategy(model=None, **keys):
    data = SimpleNamespace(**keys)
    args = (
        SimpleNamespace(data=data, model=SimpleNamespace(**model or {}))
        if DOTTED
        else SimpleNamespace(**keys, **model or {})
    )
    return SimpleNamespace(args=args, is_rank_0=lambda: False)


def table(rows):
    return Dataset.from_list(rows) if isinstance(rows, list) else rows


def pair(prompt="Which way?", chosen=" left", rejected=" right", **more):
    return {"prompt": prompt, "chosen": chosen, "rejected": rejected, **more}


def pairs(
    rows, length=32, *, tokenizer=None, chat=False, prompt_key="prompt", cls=RewardDataset, model=None, **options
):
    keys = strategy(
        model, prompt_key=prompt_key, chosen_key="chosen", rejected_key="rejected", apply_chat_template=chat
    )
    return cls(table(rows), tokenizer or proof.tokenizer(), length, keys, **{"num_processors": None} | options)


def sft(rows, length=32, *, chat=False, output_key="output", cls=SFTDataset, tokenizer=None, **options):
    keys = strategy(input_key="input", output_key=output_key, apply_chat_template=chat)
    return cls(table(rows), tokenizer or proof.tokenizer(), length, keys, num_processors=None, **options)


def unpaired(rows):
    keys = strategy(input_key="input", output_key="output", label_key="label")
    return openrlhf.datasets.UnpairedPreferenceDataset(table(rows), proof.tokenizer(), 32, keys, num_processors=None)


def items(dataset):
    return [dataset[row] for row in range(len(dataset))]


def is_identical(item):
    return item[0].equal(item[2]) and item[1].equal(item[3])
