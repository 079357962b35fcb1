"""Measures the weights that an optimizer holds on this rank. Results stay on their device, and no weight is copied."""

from collections.abc import Sequence
from typing import Any

SAMPLE_TENSORS = 64
SAMPLE_VALUES = 2**16


def basic(optimizer: Any) -> Any:
    """Without the wrappers of accelerate and DeepSpeed."""
    return _layers(optimizer)[-1]


def held_by(optimizer: Any) -> list[Any]:
    """The trainable tensors in the form that it updates: DeepSpeed's are float32 parts, and FSDP's are shards."""
    import torch

    for layer in _layers(optimizer):
        if parts := vars(layer).get("fp32_partitioned_groups_flat"):  # ZeRO-3 lends them out for each update
            return list(parts)
    groups = basic(optimizer).param_groups if isinstance(basic(optimizer), torch.optim.Optimizer) else ()
    return [each for group in groups for each in group["params"] if each.requires_grad]


def local(tensor: Any) -> Any:
    return getattr(tensor, "_local_tensor", tensor).detach()


def readable(tensors: Sequence[Any]) -> list[Any] | None:
    """This rank's parts. None if any is quantised, or kept elsewhere."""
    import torch

    parts = [local(each) for each in tensors]
    plain = all(type(each) is torch.Tensor and each.is_floating_point() and each.element_size() > 1 for each in parts)
    reachable = plain and all(
        each.layout is torch.strided and each.device.type not in ("meta", "xla") for each in parts
    )
    return [each for each in parts if each.numel()] if reachable else None


def checksums(parts: Sequence[Any]) -> Any:
    """Of the bits, so that one changed weight shows."""
    import torch

    kinds = {2: torch.int16, 4: torch.int32, 8: torch.int64}
    bits = (each.view(kinds[each.element_size()]) for each in parts)
    return stacked([each.sum(dtype=each.dtype).long() for each in bits])


def faults(parts: Sequence[Any]) -> Any:
    """How many of them hold a NaN, and how many an infinity."""
    import torch

    ends = stacked([end.float() for each in parts for end in torch.aminmax(each)]).view(-1, 2)
    return torch.stack([ends.isnan().any(dim=1).sum(), ends.isinf().any(dim=1).sum()])


def gradient_norm(tensors: Sequence[Any]) -> Any:
    """None if they are sharded, as this rank's norm is then its own."""
    import torch

    gradients = [each.grad for each in tensors if each.grad is not None]
    if any(type(each) is not torch.Tensor or each.is_sparse for each in gradients):
        return None
    norms = [torch.linalg.vector_norm(each, dtype=torch.promote_types(each.dtype, torch.float32)) for each in gradients]
    return stacked(norms).norm() if norms else 0.0


def stacked(scalars: Sequence[Any]) -> Any:
    import torch

    return torch.stack([each.to(scalars[0].device) for each in scalars])


def to_host(numbers: Sequence[Any]) -> list[float]:
    """Tensors of one value, and plain numbers. All those of a GPU are fetched with one sync."""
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
        """After the update: how far they went along it, and how far they should have, both times its length."""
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


def _layers(optimizer: Any) -> list[Any]:
    inner = getattr(optimizer, "__dict__", {}).get("optimizer")
    return [optimizer] if inner is None or inner is optimizer else [optimizer, *_layers(inner)]
