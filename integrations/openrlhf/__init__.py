"""OpenRLHF imports flash_attn and vLLM, which need a GPU. Here the first is only importable."""

import sys
import types
import uuid
from importlib.machinery import ModuleSpec

from integrations.openrlhf import vllm_on_cpu


def _unavailable(*args, **kwargs):
    raise RuntimeError("flash_attn is only a stand-in here")


for _name, _members in {
    "flash_attn": {},
    "flash_attn.bert_padding": dict.fromkeys(
        ("index_first_axis", "pad_input", "rearrange", "unpad_input"), _unavailable
    ),
    "flash_attn.utils": {},
    "flash_attn.utils.distributed": {"all_gather": _unavailable},
    "vllm": {
        "__version__": "0.29.0",
        "SamplingParams": types.SimpleNamespace,
        "AsyncEngineArgs": types.SimpleNamespace,
        "AsyncLLMEngine": vllm_on_cpu.AsyncEngine,
        "LLM": vllm_on_cpu.BatchEngine,
    },
    "vllm.inputs": {"TokensPrompt": dict},
    "vllm.utils": {"random_uuid": lambda: uuid.uuid4().hex},
    "vllm.distributed": {},
    "vllm.distributed.utils": {"StatelessProcessGroup": types.SimpleNamespace(create=dict)},
    "vllm.distributed.device_communicators": {},
    "vllm.distributed.device_communicators.pynccl": {"PyNcclCommunicator": vllm_on_cpu.WeightSender},
}.items():
    _module = sys.modules[_name] = types.ModuleType(_name)
    vars(_module).update(_members, __path__=[], __spec__=ModuleSpec(_name, None))
