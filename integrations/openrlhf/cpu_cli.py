"""Runs OpenRLHF's own command line on real DeepSpeed and one CPU rank. Only calls that name CUDA are replaced."""

import contextlib
import os
import runpy
import sys
import tempfile
from pathlib import Path
from unittest import mock

import deepspeed
import torch
import transformers
from safetensors.torch import load_file
from torch.distributed import device_mesh

from integrations import checking, proof
from integrations.openrlhf.rig import DOTTED

_FLAT = {
    "model.model_name_or_path": "pretrain",
    "train.batch_size": "train_batch_size",
    "train.micro_batch_size": "micro_train_batch_size",
    "ckpt.output_dir": "save_path",
    "ckpt.path": "ckpt_path",
    "ckpt.load_enable": "load_checkpoint",
}
_real_initialize = deepspeed.initialize
_real_mesh = device_mesh.init_device_mesh


def _initialize(*args, config, **kwargs):
    if "optimizer" in config:
        config["optimizer"]["params"]["torch_adam"] = True  # the fused one needs a compiler
    return _real_initialize(*args, config=config, **kwargs)


def _cpu_mesh(_device, *args, **kwargs):
    return _real_mesh("cpu", *args, **kwargs)


@contextlib.contextmanager
def _on_cpu():
    from openrlhf.utils.deepspeed import deepspeed as strategy

    rank = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1"}
    with (
        mock.patch.dict(os.environ, rank, MASTER_PORT=str(proof.free_port())),
        mock.patch.multiple(
            torch.cuda, set_device=mock.DEFAULT, synchronize=mock.DEFAULT, current_device=lambda: "cpu"
        ),
        mock.patch.object(strategy, "init_device_mesh", _cpu_mesh),
        mock.patch.object(strategy, "FusedAdam", torch.optim.AdamW, create=True),
        mock.patch.object(sys.modules["deepspeed.comm.torch"], "build_shm_op", lambda: None),
        mock.patch.object(deepspeed, "initialize", _initialize),
    ):
        yield


def training(kind, rows, **flags):
    """An action that returns the saved weights. Flags are dotted, with __ for the dot; True is a bare flag."""

    def action():
        folder = Path(tempfile.mkdtemp(dir=proof.SCRATCH.name))
        settings = {
            "model.model_name_or_path": proof.model_folder(),
            "data.dataset": checking.write_jsonl(folder / "rows.jsonl", rows),
            "data.max_len": 32,
            "train.batch_size": 4,
            "train.micro_batch_size": 4,
            "train.max_epochs": 1,
            "ds.zero_stage": 0,
            "ds.attn_implementation": "eager",
            "ckpt.output_dir": folder / "saved",
            **({} if kind == "sft" else {"data.prompt_key": "prompt"}),
            **{name.replace("__", "."): value for name, value in flags.items()},
        }
        arguments = [kind]
        for name, value in settings.items():
            name = name if DOTTED else _FLAT.get(name, name.partition(".")[2])
            arguments += [f"--{name}"] if value is True else [f"--{name}", str(value)]
        with _on_cpu(), mock.patch.object(sys, "argv", arguments), _one_process():
            transformers.set_seed(0)
            runpy.run_module(f"openrlhf.cli.train_{kind}", run_name="__main__")
        return load_file(folder / "saved" / "model.safetensors")

    return action


def _one_process():
    """For speed only: the datasets would start 8 processes for a handful of rows."""
    import datasets

    real_map = datasets.Dataset.map
    return mock.patch.object(
        datasets.Dataset, "map", lambda *args, **kwargs: real_map(*args, **kwargs | {"num_proc": None})
    )
