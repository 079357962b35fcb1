"""Finds the files that a Trainer's checkpoint has beside the model's, also under DeepSpeed and FSDP."""

import os
import re
from typing import Any

from rlguard.adapters.torch import _files, _inventory
from rlguard.adapters.transformers import _saved_model

PREFIX, STATE = "checkpoint-", "trainer_state.json"
_STATES = re.compile(
    r"(optimizer|scheduler|scaler|pytorch_model_fsdp)(_\d+)?(_rank\d+)?\.(pt|bin)|rng_state(_\d+)?\.pth"
)
_DISTRIBUTED = re.compile(r"(pytorch_model_fsdp|optimizer)_\d+")


def path_of(trainer: Any, trial: Any) -> str:
    """Return the folder of this step's checkpoint. Each trial of a search has its own."""
    folder = trainer.args.output_dir if trial is None else trainer._get_output_dir(trial=trial)
    return os.path.abspath(os.path.join(folder, f"{PREFIX}{trainer.state.global_step}"))


def is_on_one_node(args: Any) -> bool:
    """Only then must every rank's files be here."""
    return bool(int(os.environ.get("LOCAL_WORLD_SIZE", args.world_size)) == args.world_size)


def torn_states(folder: str, rank: int | None, is_all_here: bool) -> tuple[list[str], int]:
    """Return the torn ones, and how many were looked at. With a `rank`, those of other ranks are left to them."""
    present = sorted(_files.listed(folder))
    names = [name for name in present if _STATES.fullmatch(name) and (rank is None or _files.is_for(name, rank))]
    for tag in (name for name in present if re.fullmatch(r"global_step\d+", name)):
        names += [os.path.join(tag, name) for name in _files.of_deepspeed(os.path.join(folder, tag), rank)]
    torn = _files.torn(folder, names)
    shared = [name for name in present if _DISTRIBUTED.fullmatch(name) and not rank]
    for name in shared:
        torn += [os.path.join(name, each) for each in _files.distributed(os.path.join(folder, name), is_all_here)[1]]
    return torn, len(names) + len(shared)


def has_sharded_weights(folder: str) -> bool:
    return any(re.match(r"global_step\d+$|pytorch_model_fsdp", name) for name in _files.listed(folder))


def has_an_optimizer(folder: str) -> bool:
    return any(re.match(r"global_step\d+$|.*optimizer", name) for name in _files.listed(folder))


def in_fsdps_shards(folder: str, model: Any) -> dict[str, Any]:
    """Return the fields of a Checkpoint whose weights are only in the format of torch.distributed.checkpoint."""
    if not os.path.isdir(shards := os.path.join(folder, "pytorch_model_fsdp_0")):
        return {}
    stored = {name.removeprefix("model."): each for name, each in _files.distributed(shards, False)[0].items()}
    live = _inventory.of(model)
    fields, absent = _inventory.compare(live, stored)
    return fields | {"misnamed": [], "missing": _inventory.unaccounted(absent, live, stored)}


def torn_for_a_resume(folder: str, rank: int | None, is_all_here: bool) -> list[str]:
    """Under DeepSpeed and FSDP, the trainer loads their files and not those for `from_pretrained`."""
    weights = []
    if not has_sharded_weights(folder):
        places = ["", *(name for name in _files.listed(folder) if not name.startswith(PREFIX))]  # those of adapters
        weights = [
            os.path.join(place, name) for place in places for name in _saved_model.files_in(os.path.join(folder, place))
        ]
        weights = weights or ["model.safetensors"]
    return [*_files.torn(folder, [*weights, STATE]), *torn_states(folder, rank, is_all_here)[0]]
