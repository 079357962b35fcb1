"""OpenRLHF's models import flash_attn, which needs a GPU to build. This stand-in can be imported, and no more."""

import sys
import types
from importlib.machinery import ModuleSpec


def _unavailable(*args, **kwargs):
    raise RuntimeError("flash_attn is only a stand-in here")


for _name, _functions in {
    "flash_attn": (),
    "flash_attn.bert_padding": ("index_first_axis", "pad_input", "rearrange", "unpad_input"),
    "flash_attn.utils": (),
    "flash_attn.utils.distributed": ("all_gather",),
}.items():
    _module = sys.modules[_name] = types.ModuleType(_name)
    vars(_module).update(dict.fromkeys(_functions, _unavailable), __path__=[], __spec__=ModuleSpec(_name, None))
