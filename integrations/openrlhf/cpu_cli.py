"""Runs OpenRLHF's own command line on real DeepSpeed and a CPU. Only calls that name CUDA are replaced."""

import contextlib
import os
import runpy
import sys
import tempfile
from pathlib import Path
from unittest import mock

import transformers
from safetensors.torch import load_file

from integrations import checking, proof
from integrations.openrlhf import no_cuda
from integrations.openrlhf.rig import command_line


@contextlib.contextmanager
def _on_cpu():
    alone = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1"}
    alone["MASTER_PORT"] = str(proof.free_port())
    with mock.patch.dict(os.environ, {} if "TORCHELASTIC_RUN_ID" in os.environ else alone), no_cuda.replaced():
        yield


def arguments(kind, rows, folder, flags):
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
    return [kind, *command_line(settings)]


def training(kind, rows, **flags):
    """An action that returns the saved weights. Flags are dotted, with __ for the dot; True is a bare flag."""

    def action():
        folder = Path(tempfile.mkdtemp(dir=proof.SCRATCH.name))
        _run(arguments(kind, rows, folder, flags))
        return load_file(next(folder.glob("saved/*.safetensors"))) if os.environ.get("RANK", "0") == "0" else None

    return action


def _run(words):
    with _on_cpu(), mock.patch.object(sys, "argv", words), _one_process():
        transformers.set_seed(0)
        runpy.run_module(f"openrlhf.cli.train_{words[0]}", run_name="__main__")


def _one_process():
    """For speed only: the datasets would start 8 processes for a handful of rows."""
    import datasets

    real_map = datasets.Dataset.map
    return mock.patch.object(
        datasets.Dataset, "map", lambda *args, **kwargs: real_map(*args, **kwargs | {"num_proc": None})
    )


if __name__ == "__main__":
    _run(sys.argv[1:])
