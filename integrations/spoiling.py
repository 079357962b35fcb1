"""Ways in which a checkpoint's files go wrong."""

import contextlib
import os
from pathlib import Path
from unittest import mock

import safetensors.torch
import torch


def cut(pattern):
    def spoil(folder):
        (path,) = Path(folder).glob(pattern)
        os.truncate(path, path.stat().st_size - 30)

    return spoil


def rewritten(change):
    def spoil(folder):
        (path,) = folder.glob("*.safetensors")
        tensors = {name: each.clone() for name, each in safetensors.torch.load_file(path).items()}
        safetensors.torch.save_file(change(tensors), path, {"format": "pt"})

    return spoil


@contextlib.contextmanager
def torn_on_writing(*patterns):
    """The disk keeps only the start of each file of torch's whose path matches, and reports no error."""
    real = torch.save

    def save(value, file, *args, **kwargs):
        real(value, file, *args, **kwargs)
        path = Path(file if isinstance(file, (str, Path)) else file.name)
        if any(map(path.match, patterns)):
            hasattr(file, "flush") and file.flush()
            os.truncate(path, 100)

    with mock.patch.object(torch, "save", save):
        yield


def kept_in(folder):
    return sorted(path.name for path in Path(folder).glob("global_step*") if any(path.rglob("*model*.pt")))


def exports_as_a_pickle():
    """A model is then saved in a file that cannot be opened without running its code."""

    def pickled(_, folder, **__):
        torch.save({"weights": mock.sentinel.anything}, f"{folder}/pytorch_model.bin")

    return mock.patch("transformers.PreTrainedModel.save_pretrained", pickled)
