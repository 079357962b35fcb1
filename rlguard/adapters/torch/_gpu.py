"""Reads what torch's allocator holds on this rank's GPU. That needs no sync, and never starts CUDA."""

import sys
from typing import Any

from rlguard.core.lifecycle.memory import GpuGauge


class CudaGauge(GpuGauge):
    def __init__(self) -> None:
        self._device: int | None = None
        self.in_use()

    def in_use(self) -> int | None:
        if (cuda := _cuda()) is None:
            return None
        self._device = cuda.current_device()
        return int(cuda.memory_allocated(self._device))

    def peak(self) -> int | None:
        cuda = _cuda()
        return None if cuda is None or self._device is None else int(cuda.max_memory_allocated(self._device))


def _cuda() -> Any:
    cuda = sys.modules.get("torch.cuda")
    return cuda if getattr(cuda, "is_initialized", bool)() else None
