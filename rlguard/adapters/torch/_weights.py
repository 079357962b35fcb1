"""Measures an optimizer's weights and gradients on this rank. No weight is copied."""

import math
from collections.abc import Sequence
from typing import Any

SAMPLE_TENSORS = 64
SAMPLE_VALUES = 2**16


def layers(optimizer: Any) -> list[Any]:
    """Return it and the optimizers that it wraps, from the outside in. Megatron chains several."""
    attributes = getattr(optimizer, "__dict__", {})
    wrapped = attributes.get("chained_optimizers") or [attributes.get("optimizer")]
    return [
        optimizer,
        *(layer for each in wrapped if each is not None and each is not optimizer for layer in layers(each)),
    ]


def basic(optimizer: Any) -> Any:
    """Return the optimizer without the wrappers of accelerate, DeepSpeed and Megatron."""
    return layers(optimizer)[-1]


def held_by(optimizer: Any) -> list[Any]:
    """Return its tensors in the form that it updates: DeepSpeed's are float32 parts, and FSDP's are shards."""
    import torch

    for layer in layers(optimizer):
        if parts := getattr(layer, "__dict__", {}).get("fp32_partitioned_groups_flat"):
            return list(parts)  # ZeRO-3 lends them out for each update
    innermost = [each for each in layers(optimizer) if isinstance(each, torch.optim.Optimizer) and basic(each) is each]
    return [tensor for each in innermost for group in each.param_groups for tensor in group["params"]]


def local(tensor: Any) -> Any:
    return getattr(tensor, "_local_tensor", tensor).detach()


def readable(tensor: Any) -> Any:
    """Return this rank's part of it, which may be empty. None if it is quantised, or kept elsewhere."""
    import torch

    if getattr(tensor, "ds_tensor", None) is not None:
        tensor = _zero_3_part(tensor)
    if torch.nn.parameter.is_lazy(tensor) or not tensor.is_floating_point() or tensor.element_size() == 1:
        return None
    part = local(tensor)
    if type(part) is not torch.Tensor or part.layout is not torch.strided or part.device.type in ("meta", "xla"):
        return None
    # FSDP and Megatron free a tensor's memory, and keep its shape.
    return None if part.numel() and not part.untyped_storage().nbytes() else part


def checksums(parts: Sequence[Any]) -> list[int]:
    """Sum each one's bits, so that one changed weight shows."""
    import torch

    kinds = {2: torch.int16, 4: torch.int32, 8: torch.int64}
    bits = (each.view(kinds[each.element_size()]) for each in parts)
    return list(stacked([each.sum(dtype=each.dtype).long() for each in bits]).tolist()) if parts else []


def extremes(parts: Sequence[Any]) -> list[float]:
    """Return the size of each one's largest value. It is NaN if any value is."""
    import torch

    if not parts:
        return []
    ends = stacked([end.float() for each in parts for end in torch.aminmax(each)])
    return list(ends.view(-1, 2).abs().amax(dim=1).tolist())


def gradient_norm(tensors: Sequence[Any]) -> Any:
    """Return the gradient's norm.

    It is None without a gradient, and for a sharded one, of which this rank has a part.
    """
    import torch

    gradients = [each.grad for each in tensors if each.grad is not None]
    if not gradients or any(type(each) is not torch.Tensor or each.is_sparse for each in gradients):
        return None
    return norm_of(gradients)


def gradient_faults(tensors: Sequence[Any]) -> tuple[bool, bool, bool]:
    """Return whether this rank's part of it is unreadable, has a value that is not finite, and has no finite norm."""
    parts = [readable(each.grad) for each in tensors if each.grad is not None]
    if any(each is None for each in parts):
        return True, False, False
    parts = [each for each in parts if each.numel()]
    return False, not all(map(math.isfinite, extremes(parts))), bool(parts) and not math.isfinite(norm_of(parts))


def stacked(scalars: Sequence[Any]) -> Any:
    import torch

    return torch.stack([each.to(scalars[0].device) for each in scalars])


def to_host(numbers: Sequence[Any]) -> list[float]:
    """Return tensors of one value, and plain numbers, as floats. All those of a GPU are fetched with one sync."""
    for each in numbers:
        if not getattr(each, "is_cpu", True):
            break
    else:
        return list(map(float, numbers))
    remote = [each for each in numbers if not getattr(each, "is_cpu", True)]
    fetched = iter(stacked([local(each).float().reshape(()) for each in remote]).tolist())
    return [float(each) if getattr(each, "is_cpu", True) else next(fetched) for each in numbers]


def half_precision(parts: Sequence[Any]) -> str:
    halves = [each for each in parts if each.element_size() == 2]
    most = 2 * sum(each.numel() for each in halves) > sum(each.numel() for each in parts)
    return str(halves[0].dtype).removeprefix("torch.") if most else ""


def is_adam(optimizer: Any) -> bool:
    """A subclass or a namesake may make up for rounding."""
    import torch

    return type(basic(optimizer)) in (torch.optim.Adam, torch.optim.AdamW)


class Sample:
    """Evenly spaced values of the half-precision weights, taken just before one of Adam's updates."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = basic(optimizer)
        halves = [
            (group, each)
            for group in self._optimizer.param_groups
            for each in group["params"]
            if each.grad is not None and each.element_size() == 2 and local(each).is_contiguous()
        ]
        self._chosen = halves[:: (len(halves) // SAMPLE_TENSORS + 1) | 1]
        # Odd, so that it does not stay in one column.
        self._stride = (sum(local(each).numel() for _, each in self._chosen) // SAMPLE_VALUES + 1) | 1
        self._before = [self._of(each) for _, each in self._chosen]
        self._rates = [group["lr"] for group, _ in self._chosen]

    def compare(self) -> Any:
        """Return how far the weights went along the update, and how far they should have, both times its length."""
        sums = []
        for (group, weight), before, rate in zip(self._chosen, self._before, self._rates, strict=True):
            if state := self._optimizer.state.get(weight):
                mean, square = (1 - beta ** state["step"] for beta in group["betas"])
                spread = (self._of(state.get("max_exp_avg_sq", state["exp_avg_sq"])) / square).sqrt() + group["eps"]
                update = (self._of(state["exp_avg"]) / mean / spread * rate) * (-1 if group.get("maximize") else 1)
                sums.append(stacked([(before - self._of(weight)).dot(update), update.dot(update)]))
        return stacked(sums).sum(dim=0) if sums else None

    def _of(self, tensor: Any) -> Any:
        return local(tensor).reshape(-1)[:: self._stride].float()


def norm_of(parts: Sequence[Any]) -> Any:
    import torch

    norms = [torch.linalg.vector_norm(each, dtype=torch.promote_types(each.dtype, torch.float32)) for each in parts]
    return stacked(norms).norm()


def _zero_3_part(parameter: Any) -> Any:
    """The last ranks' parts end in padding, which holds whatever the memory held."""
    import torch

    part = parameter.ds_tensor
    before = part.numel() * torch.distributed.get_rank(parameter.ds_process_group)
    return part.detach().view(-1)[: max(parameter.ds_numel - before, 0)]
