"""verl imports this in every process. It stands in for a GPU's offload, whose result is there only after a sync."""

import math

import torch
import wrapt
from torch.distributed.fsdp import _init_utils

_under_way = []


def _finish(*_):
    while _under_way:
        parameter, values = _under_way.pop()
        parameter.data.copy_(values)


def _synchronize():
    if _under_way:
        print("waited for an offload")
    _finish()


def _leave_and_offload(leave, context, args, kwargs):
    leave(*args, **kwargs)
    for parameter in context.engine.module.parameters():
        _under_way.append((parameter, parameter.data.clone()))
        parameter.data.fill_(math.nan)


def _replace(engine):
    engine.load_fsdp_model_to_gpu = _finish  # a GPU makes the copy back after the copy out
    wrapt.wrap_function_wrapper(engine, "EngineTrainModeCtx.__exit__", _leave_and_offload)


_init_utils._check_module_states_for_sync_module_states = lambda _: None  # FSDP1 asks for a GPU there
torch.xpu.is_initialized, torch.xpu.synchronize = lambda: True, _synchronize
wrapt.register_post_import_hook(_replace, "verl.workers.engine.fsdp.transformer_impl")
