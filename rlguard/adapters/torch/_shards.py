"""Checks the files that each rank of FSDP saves for itself. verl and SkyRL name them alike."""

import contextlib
import os
import re
from typing import Any

from rlguard.adapters.torch import _files, _inventory

PREFIX = "global_step_"


def names(rank: int, size: int, *kinds: str) -> list[str]:
    """The kinds are "model", "optim" and "extra_state"."""
    return [f"{kind}_world_size_{size}_rank_{rank}.pt" for kind in kinds]


def inspect(folder: str, files: list[str], model: Any) -> dict[str, Any]:
    """Return the fields of a Checkpoint. With a `model`, the first file is this rank's part of it."""
    if torn := _files.torn(folder, files):
        return {"torn": torn}
    if model is None:
        return {"files": len(files)}
    try:
        with contextlib.ExitStack() as opened:
            stored, live = _files.tensors_in(os.path.join(folder, files[0]), opened), _inventory.of(model)
            fields, absent = _inventory.compare(live, stored)
    except _files.Unreadable:  # without a device mesh, FSDP pickles its process group with each shard
        return {"files": len(files)}
    # The same wrappers are on the model that loads it.
    return fields | {"misnamed": [], "missing": _inventory.unaccounted(absent, live, stored)}


def before_loading(folder: str, files: list[str]) -> dict[str, Any]:
    """Return the fields of a Resume. `folder` is a model's part of a checkpoint, or the whole one."""
    checkpoint = whole_checkpoint(folder)
    fields: dict[str, Any] = {"name": os.path.basename(checkpoint)}
    present = _files.listed(folder)
    is_for_other_ranks = files and files[0] not in present and any(name.startswith("model_world") for name in present)
    if is_for_other_ranks and not any(name.startswith(files[0].rpartition("_")[0]) for name in present):
        return fields  # it was saved by another number of ranks, which the framework's own error shows
    inner = os.path.relpath(folder, checkpoint)
    if torn := _files.torn(checkpoint, [os.path.normpath(os.path.join(inner, name)) for name in files]):

        def is_whole(path: str) -> bool:
            below = [os.path.join(root, name) for root, _, found in os.walk(path) for name in found]
            wanted = [os.path.join(inner, name) for name in files]
            return not _files.torn(path, [*wanted, *(each for each in below if each.endswith(".pt"))])

        fields |= {"torn": torn, "newest_whole": _files.newest_whole(os.path.dirname(checkpoint), PREFIX, is_whole)}
    return fields


def whole_checkpoint(folder: str) -> str:
    folder = os.path.abspath(folder)
    return (
        os.path.dirname(folder) if re.fullmatch(rf"{PREFIX}\d+", os.path.basename(os.path.dirname(folder))) else folder
    )
