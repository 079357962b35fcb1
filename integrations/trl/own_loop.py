"""A hand-written loop under `rlguard.Run`. As a module it is one of two ranks: FOLDER is where it leaves its result."""

import json
import math
import sys
from pathlib import Path

import torch

import rlguard


def network():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 2))


def train(optimizer=torch.optim.AdamW, *, bad=(), left_out=(), steps=12, scaler=None, wrap=None, rank=0, **options):
    """Return the weights. The loss is NaN in the `bad` steps, and the loop makes no update in those `left_out`."""
    model = wrap(network()) if wrap else network()
    optimizer = optimizer(model.parameters(), **{"lr": 0.01} | options)
    scaler = torch.amp.GradScaler("cpu", enabled=bool(scaler), init_scale=scaler or 1.0)
    with rlguard.Run(model=model, optimizer=optimizer):
        for step in range(1, steps + 1):
            loss = model(torch.full((3, 4), step + rank / 2)).square().mean() * (math.nan if step in bad else 1.0)
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            if step not in left_out:
                scaler.step(optimizer)
                scaler.update()
    return torch.cat([getattr(each, "_local_tensor", each).detach().flatten() for each in model.parameters()])


def as_a_rank(folder):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    torch.distributed.init_process_group("gloo")
    rank, mesh = torch.distributed.get_rank(), init_device_mesh("cpu", (2,))
    ways = {"ddp": torch.nn.parallel.DistributedDataParallel, "fsdp": lambda model: fully_shard(model, mesh=mesh)}
    bare = {name: train(wrap=wrap, rank=rank) for name, wrap in ways.items()}
    without_the_step = train(wrap=ways["ddp"], rank=rank, left_out=[3])
    rlguard.install()
    seen = {name: train(wrap=wrap, rank=rank).equal(bare[name]) for name, wrap in ways.items()}
    seen["quiet"] = not rlguard.findings()
    seen["skipped"] = train(wrap=ways["ddp"], rank=rank, bad=[3] if rank else ()).equal(without_the_step)
    try:
        train(wrap=ways["fsdp"], rank=rank, bad=[3] if rank else ())
    except rlguard.GuardError as error:
        seen["sharded run stopped"] = "cannot be skipped" in str(error)
    Path(folder, f"{rank}.json").write_text(json.dumps(seen))
    torch.distributed.barrier()


if __name__ == "__main__":
    as_a_rank(sys.argv[1])
