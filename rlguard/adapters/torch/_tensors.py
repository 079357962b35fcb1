"""Compares each tensor that a run trains or saves with what it was at the start."""

import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rlguard.adapters.torch import _weights


@dataclass
class Look:
    """What this rank has seen."""

    ruined: str | None = None
    """The name of a tensor that is not finite. It is empty for one that only the optimizer holds."""
    trained_is_ruined: bool = False
    moved: bool = False
    trained: int = 0
    """How many trained tensors were read."""
    compared: int = 0
    """How many of those had been read before."""
    unreadable: int = 0
    """Of the optimizer's tensors."""
    changed_buffers: list[str] = field(default_factory=list)
    """Such as the running statistics of a BatchNorm."""
    unchanged: list[str] = field(default_factory=list)
    """These have the values with which the run began."""


class _Tensor(NamedTuple):
    key: Hashable
    name: str
    part: Any
    is_trained: bool


class Tensors:
    """It keeps no reference to a tensor: even a weak one would keep torch from moving it to another device."""

    def __init__(self, optimizer: Any, model: Any) -> None:
        self._first: dict[Hashable, tuple[int, float]] = {}
        """The checksum and the largest size."""
        self.ruined_at_start = self.look(optimizer, model).ruined is not None

    def look(self, optimizer: Any, model: Any) -> Look:
        found, tensors = Look(), []
        for key, name, tensor, is_trained in _listed(optimizer, model):
            part = _weights.readable(tensor)
            found.unreadable += part is None and is_trained and isinstance(key, int)
            if part is not None and part.numel():
                # FSDP shows a shard and the whole tensor under one name.
                tensors.append(_Tensor((key, part.shape, part.dtype), name, part, is_trained))
        parts, buffers = [each.part for each in tensors], _buffer_names(model)
        if any(each.is_cpu for each in parts):
            _wait_for_copies()
        for each, checksum, size in zip(tensors, _weights.checksums(parts), _weights.extremes(parts), strict=True):
            found.trained += each.is_trained
            found.compared += each.is_trained and each.key in self._first
            if self._first.get(each.key, (None,))[0] == checksum:
                found.unchanged.append(each.name)
            first_checksum, first_size = self._first.setdefault(each.key, (checksum, size))
            found.moved |= each.is_trained and checksum != first_checksum
            if checksum != first_checksum and each.name in buffers:
                found.changed_buffers.append(each.name)
            # A model may have a constant infinity, as a mask does.
            if math.isnan(size) or (math.isinf(size) and not math.isinf(first_size)):
                found.ruined = found.ruined or each.name
                found.trained_is_ruined |= each.is_trained
        return found


def _listed(optimizer: Any, model: Any) -> Iterator[tuple[int | str, str, Any, bool]]:
    """Give each tensor with its key, its name and whether it is trained. The optimizer's go by their id."""
    import torch

    pieces = [each for each in (model if isinstance(model, list) else [model]) if isinstance(each, torch.nn.Module)]
    modules = [(f"{at}." if at else "", each) for at, each in enumerate(pieces)]  # Megatron has a list of pieces
    named = {id(tensor): (prefix + name, tensor) for prefix, each in modules for name, tensor in _saved_by(each)}
    # Packed 4-bit weights may be stored as floats, and then some of their bit patterns read as NaN.
    only_trained = any(_is_quantised(module) for each in pieces for module in each.modules())
    for tensor in _weights.held_by(optimizer):
        name, _ = named.pop(id(tensor), ("", None))
        if tensor.requires_grad or not only_trained:
            # Layers may be frozen in turn, and a float32 copy needs no gradient of its own.
            yield id(tensor), name, tensor, tensor.requires_grad or _weights.readable(tensor) is not None
    for name, tensor in named.values():
        if tensor.requires_grad or not only_trained:
            yield name, name, tensor, tensor.requires_grad


def _saved_by(model: Any) -> Iterator[tuple[str, Any]]:
    """Give the tensors that a save would hold. `state_dict()` would run hooks, and gather shards."""
    yield from model.named_parameters()
    for prefix, module in model.named_modules():
        for name, buffer in module._buffers.items():
            if buffer is not None and name not in module._non_persistent_buffers_set:
                yield f"{prefix}.{name}".lstrip("."), buffer


def _buffer_names(model: Any) -> set[str]:
    first = model[0] if isinstance(model, list) and model else model
    return {name for name, _ in first.named_buffers()} if hasattr(first, "named_buffers") else set()


def _is_quantised(module: Any) -> bool:
    return bool(vars(module).get("is_quantized")) or "quant_state" in vars(module)


def _wait_for_copies() -> None:
    """An offload to the CPU may still be under way, as nobody else reads its result there."""
    import torch

    for name in ("cuda", "npu", "xpu"):
        if (devices := getattr(torch, name, None)) and devices.is_initialized():
            devices.synchronize()
