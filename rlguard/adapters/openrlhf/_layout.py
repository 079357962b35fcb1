"""Works out how OpenRLHF deals a rollout batch out: in whole micro-batches, and the last rank gets the rest."""

import math
from dataclasses import dataclass
from typing import Any

from rlguard.adapters.openrlhf._flags import flag, value
from rlguard.patch import releases


@dataclass(frozen=True)
class Jam:
    model: str
    shares: list[int]
    harm: str


class Layout:
    def __init__(self, args: Any) -> None:
        self.prompts: int = value(args, "rollout.batch_size")
        self.samples: int = value(args, "rollout.n_samples_per_prompt")
        self.rollout_micro_batch: int = value(args, "rollout.micro_batch_size")
        self.batch: int = value(args, "train.batch_size")
        self.micro_batch: int = value(args, "train.micro_batch_size")
        self.dynamic = bool(value(args, "train.dynamic_batch_enable"))
        self._sharded = value(args, "ds.zero_stage") == 3
        used = {
            "actor": True,
            "critic": value(args, "critic.model_name_or_path"),
            "ref": value(args, "algo.kl.init_coef") > 0,
            "reward": not value(args, "reward.remote_url"),
        }
        copies = value(args, "ds.ring_attn_size") * value(args, "ds.tensor_parallel_size")
        self.ranks: dict[str, int] = {
            model: max(1, value(args, f"{model}.num_nodes") * value(args, f"{model}.num_gpus_per_node") // copies)
            for model in used
            if used[model]
        }
        self.trained = [model for model in ("actor", "critic") if model in self.ranks]

    @property
    def rows(self) -> int:
        return self.prompts * self.samples

    def shares(self, rows: int, model: str) -> list[int]:
        ranks, micro = self.ranks[model], self.rollout_micro_batch
        most = math.ceil(math.ceil(rows / micro) / ranks) * micro
        return [max(0, min(most, rows - rank * most)) for rank in range(ranks)]

    def rows_trained(self, rows: int, model: str) -> int:
        if self.dynamic:
            return rows - rows % self.batch
        return sum(share - share % self.micro_batch for share in self.shares(rows, model))

    def jam(self, rows: int, model: str) -> Jam | None:
        """Each micro-batch ends in a collective, so all ranks need the same number of them."""
        if self.dynamic or not rows:
            return None
        shares = self.shares(rows, model)
        forward = [math.ceil(share / self.rollout_micro_batch) for share in shares]
        if sum(forward) < len(shares):
            return Jam(model, shares, f"the run dies, with fewer micro-batches than the {model} has ranks")
        uneven_training = model in self.trained and len({share // self.micro_batch for share in shares}) > 1
        if uneven_training or (self._sharded and len(set(forward)) > 1):
            return Jam(model, shares, f"the {model}'s ranks get unequal numbers of micro-batches, and hang")
        return None

    def first_jam(self, rows: int) -> Jam | None:
        return next(filter(None, (self.jam(rows, model) for model in self.ranks)), None)

    def dealing(self) -> str:
        return (
            f"rows are dealt out in micro-batches of {flag('rollout.micro_batch_size')}={self.rollout_micro_batch}, "
            f"and trained on in those of {flag('train.micro_batch_size')}={self.micro_batch}"
        )


def trains_on_last_batch(args: Any) -> bool | None:
    """Return whether an episode's incomplete last batch is used. None if that is not known.

    Only a branch inside `fit` shows it, so this goes by the releases that were run.
    """
    if value(args, "train.async_enable") or releases.version("openrlhf") is None:
        return None
    if releases.is_at_least("openrlhf", "0.11.2"):
        return True
    return None if releases.is_at_least("openrlhf", "0.10.5") else False
