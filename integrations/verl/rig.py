"""verl's real datasets, batches and advantages. No model and no GPU worker runs."""

import copy
import functools
import os
import tempfile

import numpy as np
import pyarrow
import pyarrow.parquet
import torch
import verl
from hydra import compose, initialize_config_dir
from omegaconf import OmegaConf
from verl import DataProto
from verl.trainer.ppo import ray_trainer
from verl.utils.dataset import rl_dataset

from integrations import proof

VERSION = proof.version("verl")
STACKS_LISTS = VERSION < (0, 6)
ESTIMATORS = [each.value for each in ray_trainer.AdvantageEstimator]
if VERSION[:2] == (0, 7):  # there compute_advantage cannot call these two at all
    ESTIMATORS = [each for each in ESTIMATORS if "optimal_token" not in each]


def cells(values):
    return np.fromiter(values, dtype=object, count=len(values))


def parquet(rows):
    path = os.path.join(tempfile.mkdtemp(dir=proof.SCRATCH.name), "rows.parquet")
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    return path


def dataset(rows, tokenizer=None, cls=rl_dataset.RLHFDataset, **settings):
    defaults = {"max_prompt_length": 64, "filter_overlong_prompts_workers": 1 if STACKS_LISTS else None}
    return cls(parquet(rows), tokenizer or proof.tokenizer(), OmegaConf.create(defaults | settings))


def config(*overrides):
    return copy.deepcopy(_composed(overrides))


@functools.cache
def _composed(overrides):
    with initialize_config_dir(os.path.join(os.path.dirname(verl.__file__), "trainer", "config"), version_base=None):
        return compose("ppo_trainer", list(overrides))


def in_a_run(action, *overrides):
    """verl's datasets are not handed the run's config, but its entry points hold one while they build them."""

    def entry_point(config):
        return action()

    return lambda: entry_point(config(*overrides))


def rollouts(scores, uids=None, lengths=None, width=4):
    """A padded batch, with each score on its response's last token."""
    size = len(scores)
    lengths = torch.tensor(lengths or [2 + row % 2 for row in range(size)])
    mask = (torch.arange(width) < lengths[:, None]).long()
    rewards = torch.zeros(size, width)
    rewards[torch.arange(size), lengths - 1] = torch.tensor(scores, dtype=torch.float32)
    tensors = {
        "prompts": torch.full((size, 2), 100),
        "responses": mask * 101,
        "response_mask": mask,
        "attention_mask": torch.cat([torch.ones(size, 2).long(), mask], dim=1),
        "token_level_scores": rewards,
        "token_level_rewards": rewards.clone(),
        "values": mask * 0.25,
        "old_log_probs": mask * -1.0,
        "sum_pi_squared": mask * 0.5,
    }
    columns = {
        "uid": cells(list(uids or "a" * size)),
        "accuracy": np.nan_to_num(np.array(scores, dtype=float), posinf=0, neginf=0),
        "data_source": cells(["toy"] * size),
        "reward_model": cells([{"ground_truth": row} for row in range(size)]),
        "extra_info": cells([{} for _ in range(size)]),
    }
    return DataProto.from_dict(tensors, columns)


ALGORITHM = OmegaConf.create(
    {"gamma": 1.0, "use_pf_ppo": False, "norm_adv_by_std_in_grpo": True, "gdpo_reward_keys": ["accuracy"]}
)


def advantages(batch, estimator="grpo"):
    if estimator == "remax":
        batch.batch["reward_baselines"] = torch.full((len(batch),), 0.5)
    result = ray_trainer.compute_advantage(batch, ray_trainer.AdvantageEstimator(estimator), config=ALGORITHM)
    return {key: result.batch[key] for key in ("advantages", "returns")}


def contents(batch):
    return {"tensors": {} if batch.batch is None else dict(batch.batch.items()), "columns": batch.non_tensor_batch}
