"""Real tokenizers with their own chat templates, cut to their commonest tokens like the default one.

Qwen's and Llama 3's vocabularies come from their makers' packages, and their templates from the copies that TRL keeps
to recognise them by.
"""

import base64
import copy
import functools
import itertools
import shutil
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from integrations import proof

_FILES = Path(sys.prefix, "vocabularies")
_QWEN = {"file": "qwen_agent/utils/qwen.tiktoken", "pad_token": "<|endoftext|>", "eos_token": "<|im_end|>"}
_LLAMA = {"file": "llama_models/llama3/tokenizer.model", "pad_token": "<|end_of_text|>", "eos_token": "<|eot_id|>"}
_FAMILIES = {
    "qwen2_5": _QWEN | {"others": ["<|im_start|>"]},
    "qwen3": _QWEN | {"others": ["<|im_start|>", "<think>", "</think>"]},
    "llama3_1": _LLAMA | {"bos_token": "<|begin_of_text|>", "others": ["<|start_header_id|>", "<|end_header_id|>"]},
}
NAMES = ["smollm2", *_FAMILIES]


@functools.cache
def load(name):
    """Llama 3's adds BOS to a text, and its template writes one."""
    from tokenizers import processors
    from transformers import PreTrainedTokenizerFast
    from transformers.convert_slow_tokenizer import TikTokenConverter

    if name == "smollm2":
        return proof.tokenizer()
    special = dict(_FAMILIES[name])
    converter = TikTokenConverter(str(_FILES / special.pop("file")))
    converter.additional_special_tokens = converter.extra_special_tokens = special.pop("others")
    reader = SimpleNamespace(load_tiktoken_bpe=_commonest)
    with mock.patch.dict(sys.modules, {"tiktoken": reader, "tiktoken.load": reader}):
        backend = converter.converted()
    backend.add_special_tokens(list(special.values()))
    if bos := special.get("bos_token"):
        known = [(bos, backend.token_to_id(bos))]
        backend.post_processor = processors.TemplateProcessing(single=f"{bos} $A", special_tokens=known)
    inputs = ["input_ids", "attention_mask"]
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=template(name), model_input_names=inputs, **special
    )


def template(name):
    """Those whose names end in _training mark the assistant's turns."""
    return (_FILES / "trl" / "chat_templates" / f"{name}.jinja").read_text(encoding="utf-8")


def changed(name="smollm2", **attributes):
    tokenizer = copy.deepcopy(load(name))
    for attribute, value in attributes.items():
        setattr(tokenizer, attribute, value)
    return tokenizer


def extended(**roles):
    """With a token that the model lacks, by default <map>."""
    tokenizer = changed()
    tokenizer.add_special_tokens(roles or {"additional_special_tokens": ["<map>"]})
    return tokenizer


def saved_with_model(tokenizer):
    """A folder that holds it beside the default model."""
    folder = shutil.copytree(proof.model_folder(), tempfile.mkdtemp(dir=proof.SCRATCH.name), dirs_exist_ok=True)
    tokenizer.save_pretrained(folder)
    return folder


def always_thinking():
    """Its generation prompt opens a thought, which its finished turns do not have."""
    header = "{{ '<|im_start|>assistant\n"
    return changed(chat_template=proof.tokenizer().chat_template.replace(header, header + "<think>\n"))


def _commonest(path):
    with open(path) as lines:
        pairs = map(str.split, itertools.islice(lines, proof.SMALL_VOCABULARY))
        return {base64.b64decode(token): int(rank) for token, rank in pairs}
