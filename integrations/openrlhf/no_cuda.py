"""Replaces the calls that name CUDA or need a compiler, and nothing else, so that DeepSpeed itself runs on a CPU."""

import contextlib
import sys
from unittest import mock


class _Cpu(str):
    """The replay buffer also spells a device as f"cuda:{current_device()}", and never uses that one."""

    def __format__(self, _):
        return "0"


@contextlib.contextmanager
def replaced():
    import deepspeed
    import torch
    from openrlhf.utils.deepspeed import deepspeed as strategy
    from torch.distributed.device_mesh import init_device_mesh

    real_initialize = deepspeed.initialize

    def initialize(*args, config, **kwargs):
        if "optimizer" in config:
            config["optimizer"]["params"]["torch_adam"] = True
        return real_initialize(*args, config=config, **kwargs)

    idle = dict.fromkeys(("set_device", "synchronize", "current_stream"), lambda *args, **kwargs: None)
    with (
        mock.patch.multiple(torch.cuda, **idle, current_device=lambda: _Cpu("cpu")),
        mock.patch.object(
            strategy, "init_device_mesh", lambda _, *args, **kwargs: init_device_mesh("cpu", *args, **kwargs)
        ),
        mock.patch.object(strategy, "FusedAdam", torch.optim.AdamW, create=True),
        mock.patch.object(sys.modules["deepspeed.comm.torch"], "build_shm_op", lambda: None),
        mock.patch.object(deepspeed, "initialize", initialize),
    ):
        yield


@contextlib.contextmanager
def unpacked():
    """Dynamic batching switches on packing and FlashAttention. This switches them off again in the models."""
    from openrlhf import models

    def eager(build):
        plain = {"attn_implementation": "eager", "packing_samples": False}
        return lambda *args, **kwargs: build(*args, **kwargs | plain)

    users = [models, *filter(None, [sys.modules.get("openrlhf.trainer.ray.ppo_critic")])]
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(models.Actor, "__init__", eager(models.Actor.__init__)))
        for module in users:
            critic = eager(module.get_llm_for_sequence_regression)
            stack.enter_context(mock.patch.object(module, "get_llm_for_sequence_regression", critic))
        yield
