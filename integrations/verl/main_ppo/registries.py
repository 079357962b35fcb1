"""verl imports this in every process. It adds a platform whose device is the CPU, and a rollout engine for it."""

import importlib

import torch
from verl.plugin.platform.platform_cuda import PlatformCUDA
from verl.plugin.platform.platform_manager import PlatformRegistry

_ENGINE = f"{__package__}.engine"


def _nothing(*args, **kwargs):
    return 0


class _CpuAsCuda:
    """Has what verl asks of torch.cuda."""

    def __getattr__(self, name):
        if name == "empty_cache" or name.endswith(("memory_allocated", "memory_reserved")):
            return _nothing
        return getattr(torch if name.endswith("et_rng_state") else torch.cpu, name)

    def mem_get_info(self):
        return 0, 0

    def get_device_name(self):
        return "CPU"


@PlatformRegistry.register(platform="cpu")
class CpuPlatform(PlatformCUDA):
    """Ray still schedules one GPU for it, which does not exist."""

    device_name = vendor_name = "cpu"
    device_module = _CpuAsCuda()
    empty_cache = set_allocator_settings = set_device = synchronize = _nothing

    def is_available(self):
        return True

    def current_device(self):
        return "cpu"

    def communication_backend_name(self):
        return "gloo"


def _register_engine():
    # These ask for the platform as they are imported.
    from verl.workers.rollout import base, replica

    replica.RolloutReplicaRegistry.register("cpu", lambda: importlib.import_module(_ENGINE).Launcher)
    base._ROLLOUT_REGISTRY["cpu", "async"] = f"{_ENGINE}.WeightSender"


_register_engine()
