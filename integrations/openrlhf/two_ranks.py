"""Run by torchrun: `train_sft` with a fault on rank 1 only. Each rank saves what it ended on."""

import math
import os
import sys
from unittest import mock

import deepspeed
import torch
from openrlhf.utils.deepspeed import DeepspeedStrategy

from integrations import proof, unstable
from integrations.openrlhf.cpu_cli import training

ROWS = [{"input": f"Door {number}?", "output": " left"} for number in range(24)]
RANK = int(os.environ["RANK"])


def sft(stage, **flags):
    return training("sft", ROWS, data__output_key="output", train__micro_batch_size=2, ds__zero_stage=stage, **flags)


def own_view_after(action):
    """All the weights, as this rank sees them when they are saved."""
    seen, real = [], DeepspeedStrategy.save_model

    def save_model(self, model, *args, **kwargs):
        with deepspeed.zero.GatheredParameters(list(model.parameters())):
            seen.append(torch.cat([each.detach().flatten() for each in model.parameters()]))
        real(self, model, *args, **kwargs)

    with mock.patch.object(DeepspeedStrategy, "save_model", save_model):
        action()
    return seen[0]


def with_a_ruined_shard(action):
    real = DeepspeedStrategy.optimizer_step

    def optimizer_step(self, optimizer, *args, **kwargs):
        real(self, optimizer, *args, **kwargs)
        optimizer.fp32_partitioned_groups_flat[0].data[0] *= math.nan if RANK else 1

    with mock.patch.object(DeepspeedStrategy, "optimizer_step", optimizer_step):
        return proof.outcome(action)


if __name__ == "__main__":
    folder = sys.argv[1]
    skipped = [own_view_after(unstable.during(sft(stage), 2, rank=1)) for stage in (2, 3)]
    streak = proof.outcome(unstable.during(sft(3), *range(9), rank=1))
    ruin = with_a_ruined_shard(sft(3, ckpt__save_steps=1, ckpt__path=f"{folder}/checkpoints"))
    torch.save({"skipped": skipped, "stops": [str(streak.error), str(ruin.error)]}, f"{folder}/{RANK}.pt")
