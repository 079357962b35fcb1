"""Reads the files of a checkpoint: their headers, and a few values. Nothing is loaded whole, or written."""

import contextlib
import json
import math
import os
import pickle
import re
import zipfile
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from rlguard.adapters.torch import _weights
from rlguard.core import signals

SAMPLE = 64
"""So many values of a tensor's first row are read."""
_RANK = re.compile(r"(?:zero_pp_rank_|_rank_?|rng_state_)(\d+)")


class Unreadable(Exception):
    """The text says why the tensors cannot be compared. It is no sign of a fault."""


class Stored(NamedTuple):
    shape: tuple[int, ...]
    sample: Callable[[], Any] = lambda: None
    """It gives what `corner` gives for the tensor, or None."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def corner(tensor: Any, dimensions: int) -> Any:
    return tensor[(slice(0, 1),) * (dimensions - 1) + (slice(0, SAMPLE),)] if dimensions else None


def is_remote(path: object) -> bool:
    return "://" in str(path)


def tensors_in(path: str, opened: contextlib.ExitStack) -> dict[str, Stored]:
    """Return those of a whole file that the framework itself loads. They can be sampled while `opened` is."""
    return _in_safetensors(path, opened) if path.endswith(".safetensors") else _in_torchs_file(path)


def torn(folder: str, names: Iterable[str]) -> list[str]:
    """Return those of the folder's files that are cut short or missing."""
    return [name for name in names if not _is_whole(os.path.join(folder, name))]


def shards_of(folder: str, index: str) -> list[str]:
    """Return the files that an index names. One that is torn names none."""
    path = os.path.join(folder, index)
    with signals.suppress(OSError, ValueError, KeyError, AttributeError, TypeError), open(path, "rb") as file:
        return sorted(set(map(str, json.load(file)["weight_map"].values())))
    return []


def of_deepspeed(folder: str, rank: int | None = None) -> list[str]:
    """Return the files of one of DeepSpeed's tags. With a `rank`, those of other ranks are left to them."""
    names = sorted(name for name in listed(folder) if name.endswith("_states.pt"))
    if not any(name.endswith("model_states.pt") for name in names):
        names.append("mp_rank_00_model_states.pt")
    return [name for name in names if rank is None or "zero_pp" not in name or is_for(name, rank)]


def is_for(name: str, rank: int) -> bool:
    """Return False for the file of another rank."""
    return not (found := _RANK.search(name)) or int(found[1]) == rank


def distributed(folder: str, is_all_here: bool) -> tuple[dict[str, Stored], list[str]]:
    """Return the tensors and the torn files of a folder of torch.distributed.checkpoint's."""
    from torch.distributed.checkpoint import FileSystemReader

    try:
        metadata = FileSystemReader(folder).read_metadata()
    except (OSError, EOFError, pickle.UnpicklingError) as error:
        signals.pass_on(error)
        return {}, [".metadata"]
    ends: dict[str, int] = {}
    for piece in metadata.storage_data.values():
        ends[piece.relative_path] = max(piece.offset + piece.length, ends.get(piece.relative_path, 0))
    present = set(listed(folder))
    short = [
        name for name, end in ends.items() if name in present and os.path.getsize(os.path.join(folder, name)) < end
    ]
    sizes = {name: getattr(each, "size", None) for name, each in metadata.state_dict_metadata.items()}
    stored = {name: Stored(tuple(size)) for name, size in sizes.items() if size is not None}
    return stored, sorted([*short, *(ends.keys() - present if is_all_here else ())])


def listed(folder: str) -> list[str]:
    with signals.suppress(OSError):
        return os.listdir(folder)
    return []


def newest_whole(folder: str, prefix: str, is_whole: Callable[[str], bool]) -> str:
    """Return the path of the checkpoint with the highest number that passes, or ''."""
    numbered = {int(name[len(prefix) :]): name for name in listed(folder) if re.fullmatch(rf"{prefix}\d+", name)}
    paths = (os.path.join(folder, numbered[number]) for number in sorted(numbered, reverse=True))
    return next(filter(is_whole, paths), "")


def _is_whole(path: str) -> bool:
    """Each of these formats shows from its header or its end whether it is complete."""
    from safetensors import SafetensorError, safe_open

    with signals.suppress(FileNotFoundError, SafetensorError, ValueError):
        if path.endswith(".safetensors"):
            with safe_open(path, "pt"):
                return True
        with open(path, "rb") as file:
            if path.endswith(".json"):
                return json.load(file) is not None
            is_a_bare_pickle = file.read(1) == pickle.PROTO  # torch's older format has no end to look for
            return is_a_bare_pickle or zipfile.is_zipfile(file)
    return False


def _in_safetensors(path: str, opened: contextlib.ExitStack) -> dict[str, Stored]:
    from safetensors import safe_open

    file = opened.enter_context(safe_open(path, "pt"))

    def describe(part: Any) -> Stored:
        shape = tuple(part.get_shape())
        return Stored(shape, lambda: corner(part, len(shape)))

    return {name: describe(file.get_slice(name)) for name in file.keys()}  # noqa: SIM118 (it is no mapping)


def _in_torchs_file(path: str) -> dict[str, Stored]:
    """The file is mapped, and nothing but tensors is unpickled."""
    import torch

    def describe(tensor: Any) -> Stored:
        return Stored(tuple(tensor.shape), lambda: corner(_weights.local(tensor), tensor.ndim))

    try:
        loaded = torch.load(path, map_location="cpu", mmap=True, weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, TypeError) as error:
        signals.pass_on(error)
        raise Unreadable(f"{os.path.basename(path)} holds more than plain tensors") from None
    return {str(name): describe(each) for name, each in loaded.items() if isinstance(each, torch.Tensor)}
