"""The prompts of an RLHFDataset."""

from typing import Any

READERS = ("__init__", "_read_files_and_tokenize", "__getitem__", "_build_messages")
"""A subclass with its own may make anything of a row."""


def rendered(dataset: Any, prompt: Any, **more: Any) -> str:
    options = {**getattr(dataset, "apply_chat_template_kwargs", {}), "tokenize": False, "add_generation_prompt": True}
    options.pop("return_dict", None)
    return str((dataset.processor or dataset.tokenizer).apply_chat_template(prompt, **options | more))
