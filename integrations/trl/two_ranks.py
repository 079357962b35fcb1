"""Run by torchrun. Rank 1 meets an infinite reward in RLOO; then both ranks drop one DPO pair."""

import math
import os
import sys

import rlguard

if __name__ == "__main__":
    folder, activation = sys.argv[1:]
    if activation == "install":
        rlguard.install(log_dir=f"{folder}/logs")
    import torch

    from integrations.trl import rig

    rank = int(os.environ["RANK"])
    rewards = [math.inf if rank else 0.0, 1.0, 2.0, 3.0]
    run = rig.scored("RLOO", rewards, max_steps=2, ddp_backend="gloo")()
    assert run.steps == 2 and run.moved
    pairs = [rig.pair(rejected=" left"), *(rig.pair("?" * number) for number in range(1, 5))]
    assert len(rig.build("DPO", pairs, ddp_backend="gloo").train_dataset) == 4
    torch.save(run.weights, f"{folder}/{rank}.pt")
    torch.distributed.destroy_process_group()
