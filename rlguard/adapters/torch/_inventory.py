"""Lists a model's tensors as a save would name them, and compares them with those of a checkpoint."""

import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rlguard.adapters.torch import _files, _weights
from rlguard.adapters.torch._files import Stored

_WRAPPERS = re.compile(r"^(module\.)+|(?<![^.])(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
_SAMPLED = 16
"""The values of so many tensors are compared."""


@dataclass(eq=False)
class Live:
    names: list[str]
    """A tied tensor has several."""
    shape: tuple[int, ...]
    """That of the whole tensor, of which this rank may hold a part."""
    is_trained: bool
    tensor: Any = None

    @property
    def name(self) -> str:
        return plain(self.names[0])


def plain(name: str) -> str:
    """Return a tensor's name without the wrappers of torch.compile, DDP, FSDP and activation checkpointing."""
    return _WRAPPERS.sub("", _WRAPPERS.sub("", name))


def of(model: Any, changed_buffers: Collection[str] = ()) -> list[Live]:
    """`state_dict()` would run hooks, and gather shards."""
    flat = {each.name: each for each in _flattened_by_fsdp(model)}
    found: dict[int, Live] = {}
    for name, tensor in model.named_parameters(remove_duplicate=False):
        if id(tensor) in found:
            found[id(tensor)].names.append(name)
        elif not (flat and (name.endswith("_flat_param") or plain(name) in flat)):
            shape = tuple(getattr(tensor, "ds_shape", tensor.shape))
            found[id(tensor)] = Live([name], shape, tensor.requires_grad, tensor)
    changed = set(map(plain, changed_buffers))
    buffers = [Live([name], tuple(each.shape), plain(name) in changed, each) for name, each in model.named_buffers()]
    return [*found.values(), *flat.values(), *buffers]


def compare(
    live: Sequence[Live], stored: Mapping[str, Stored], key: Callable[[str], str] = plain
) -> tuple[dict[str, Any], list[Live]]:
    """Return the fields of a Checkpoint, and the trained tensors that no saved name stands for."""
    by_key = {key(name): name for name in stored}
    trained = [each for each in live if each.is_trained]
    saved_as = [next((by_key[wanted] for wanted in map(key, each.names) if wanted in by_key), None) for each in trained]
    pairs = [(each, name) for each, name in zip(trained, saved_as, strict=True) if name is not None]
    fields = {
        "trained": len(trained),
        "is_empty": not any(each.size for each in stored.values()) and not pairs,
        "misnamed": [name for _, name in pairs if plain(name) != name],
        "partial": [each.name for each, name in pairs if stored[name].size < math.prod(each.shape)],
        "stale": _stale([(each, stored[name]) for each, name in pairs]),
    }
    return fields, [each for each, name in zip(trained, saved_as, strict=True) if name is None]


def unaccounted(absent: Sequence[Live], live: Sequence[Live], stored: Mapping[str, Stored]) -> list[str]:
    """Return the names of the absent tensors, unless the file has as many values under names of its own.

    transformers saves many models in an older layout, with tensors renamed, split or fused, and converts them back.
    """
    if not absent:
        return []
    known = {plain(name) for each in live for name in each.names}
    others = sum(each.size for name, each in stored.items() if plain(name) not in known)
    return [each.name for each in absent] if others < sum(math.prod(each.shape) for each in absent) else []


def differ(first: Any, second: Any) -> bool | None:
    """Compare two samples. One may have been rounded to fewer bits. None if they cannot be compared."""
    import torch

    if first is None or second is None or first.shape != second.shape or not first.numel():
        return None
    rounding = max(torch.finfo(each.dtype).eps if each.is_floating_point() else 1 for each in (first, second))
    tolerance = {"rtol": rounding, "atol": 1e-7} if first.dtype != second.dtype else {"rtol": 0.0, "atol": 0.0}
    return not torch.allclose(first.cpu().float(), second.cpu().float(), equal_nan=True, **tolerance)


def sample_of(each: Live) -> Any:
    """Return the corner of this rank's part, where that is the corner of the whole or of a shard that it saves."""
    part = None if each.tensor is None or hasattr(each.tensor, "ds_shape") else _weights.readable(each.tensor)
    return None if part is None or part.ndim != len(each.shape) else _files.corner(part, part.ndim)


def _stale(pairs: Sequence[tuple[Live, Stored]]) -> list[str]:
    """A conversion may reorder the values of some tensors under their own names, so most must differ."""
    alike = [(each, saved) for each, saved in pairs if each.shape == saved.shape and saved.size]
    chosen = alike[:: len(alike) // _SAMPLED + 1]
    verdicts = [(each.name, differ(sample_of(each), saved.sample())) for each, saved in chosen]
    differing = [name for name, verdict in verdicts if verdict]
    return differing if 2 * len(differing) > sum(verdict is not None for _, verdict in verdicts) else []


def _flattened_by_fsdp(model: Any) -> Iterator[Live]:
    """The first FSDP keeps the tensors of a block in one, and remembers their names and shapes."""
    for prefix, module in model.named_modules():
        if (flat := getattr(vars(module).get("_handle"), "flat_param", None)) is not None:
            originals = getattr(flat, "_params", None) or [flat] * len(flat._fqns)
            for name, shape, each in zip(flat._fqns, flat._shapes, originals, strict=False):
                yield Live([f"{prefix}.{name}".lstrip(".")], tuple(shape), each.requires_grad)
