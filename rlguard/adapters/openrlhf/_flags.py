"""Spells and reads OpenRLHF's settings, which went from --max_len to --data.max_len in 0.10."""

import functools
import importlib.util
from typing import Any

_FLAT_NAMES = {
    "actor.adam.lr": "actor_learning_rate",
    "algo.advantage.estimator": "advantage_estimator",
    "algo.dynamic_filtering_enable": "dynamic_filtering",
    "algo.dynamic_filtering_range": "dynamic_filtering_reward_range",
    "algo.kl.init_coef": "init_kl_coef",
    "algo.kl.target": "kl_target",
    "algo.kl.use_loss": "use_kl_loss",
    "ckpt.disable_ds": "disable_ds_ckpt",
    "ckpt.load_enable": "load_checkpoint",
    "ckpt.path": "ckpt_path",
    "ckpt.save_hf": "save_hf_ckpt",
    "critic.freezing_steps": "freezing_actor_steps",
    "critic.model_name_or_path": "critic_pretrain",
    "ds.lora.rank": "lora_rank",
    "ds.tensor_parallel_size": "ds_tensor_parallel_size",
    "eval.dataset": "eval_dataset",
    "reward.clip_range": "reward_clip_range",
    "ref.model_name_or_path": "ref_pretrain",
    "model.model_name_or_path": "pretrain",
    "reward.model_name_or_path": "reward_pretrain",
    "reward.remote_url": "remote_rm_url",
    "rollout.batch_size": "rollout_batch_size",
    "rollout.max_tokens_per_gpu": "rollout_max_tokens_per_gpu",
    "rollout.micro_batch_size": "micro_rollout_batch_size",
    "train.async_enable": "async_train",
    "train.batch_size": "train_batch_size",
    "train.dynamic_batch_enable": "use_dynamic_batch",
    "train.max_tokens_per_gpu": "train_max_tokens_per_gpu",
    "train.micro_batch_size": "micro_train_batch_size",
    "vllm.gpu_memory_utilization": "vllm_gpu_memory_utilization",
    "vllm.num_engines": "vllm_num_engines",
} | {
    f"{model}.{name}": f"{model}_{name}"
    for model in ("actor", "critic", "ref", "reward")
    for name in ("num_nodes", "num_gpus_per_node")
}


def flag(dotted: str) -> str:
    return f"--{dotted}" if _flags_are_dotted() else f"--{_flat(dotted)}"


def value(args: Any, dotted: str) -> Any:
    nested = functools.reduce(lambda section, name: getattr(section, name, None), dotted.split("."), args)
    return getattr(args, _flat(dotted), None) if nested is None else nested


def _flat(dotted: str) -> str:
    return _FLAT_NAMES.get(dotted, dotted.partition(".")[2])


@functools.cache
def _flags_are_dotted() -> bool:
    """That module turns dotted flags into nested settings."""
    return importlib.util.find_spec("openrlhf.utils.config") is not None
