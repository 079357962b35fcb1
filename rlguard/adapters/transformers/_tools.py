"""Lists the tools that are built on transformers.Trainer: how each is known, and what it calls its settings."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Tool:
    name: str
    distribution: str
    modules: str
    """A pattern for the top level of the modules that hold its code."""
    limit: Callable[[Any], Any]
    """It gives the trainer's limit on the tokens of a row."""
    limit_name: str | Callable[[Any], str]
    names: Mapping[str, str] = field(default_factory=dict)
    """These replace the names and fixes in a message. The rules show what each key is for."""
    prepares_rows: bool = True
    """It drops, cuts and shuffles the user's rows before the trainer gets them."""
    keeps_the_meaning: bool = False
    """It only rewrites a trainer for speed, so a repair that is right for the original is right for it too."""


def _cutoff_len(trainer: Any) -> Any:
    """Only one of LLaMA-Factory's callbacks is given its settings for the data."""
    held = (vars(each).get("data_args") for each in trainer.callback_handler.callbacks)
    return next((each.cutoff_len for each in held if hasattr(each, "cutoff_len")), None)


def _setting(trainer: Any) -> Any:
    args = vars(trainer).get("args")
    return getattr(args, "max_length", None) or getattr(args, "max_seq_length", None)


def _unsloths_name(trainer: Any) -> str:
    """Its own setting replaces TRL's in SFT. Elsewhere the model's only caps TRL's."""
    holders = [vars(trainer).get("model"), vars(trainer).get("args") if "SFT" in type(trainer).__name__ else None]
    caps = {getattr(each, "max_seq_length", None) for each in holders} - {None}
    return "max_seq_length" if _setting(trainer) in caps else "max_length"


NONE = Tool("", "", "", _setting, "max_length", prepares_rows=False)
"""It stands for transformers or TRL alone."""

TOOLS = (
    Tool(
        "LLaMA-Factory",
        "llamafactory",
        "llamafactory",
        _cutoff_len,
        "cutoff_len",
        {
            "mask_maker": "LLaMA-Factory",
            "find_answer": "check the answers that the columns in dataset_info.json select",
            "add_stop": "set template to the one that belongs to this model",
            "set_stop": "set template to the one that belongs to this model",
            "resize": "set template to the one that belongs to this model, or resize_vocab to true",
            "train_embedding": "set additional_target to embed_tokens,lm_head",
            "train_output": "set additional_target to lm_head",
            "train_head": "add the head to additional_target",
            "save_beside": "list their modules in additional_target",
            "unfreeze": "check finetuning_type, and freeze_trainable_layers or lora_target",
        },
    ),
    Tool(
        "ms-swift",
        "ms-swift",
        "swift",
        lambda trainer: getattr(vars(trainer).get("template"), "max_length", None),
        "--max_length",
        {
            "mask_maker": "ms-swift",
            "find_answer": 'check --loss_scale, and the "loss" of the assistant\'s messages',
            "add_stop": "set --template to the one that belongs to this model",
            "set_stop": "set --template to the one that belongs to this model",
            "resize": "list the tokens in --new_special_tokens",
            "train_embedding": "add --modules_to_save embed_tokens lm_head",
            "train_output": "add --modules_to_save lm_head",
            "train_head": "add the head to --modules_to_save",
            "save_beside": "list their modules in --modules_to_save",
            "unfreeze": "check --freeze_parameters_ratio, --freeze_parameters and --target_modules",
        },
    ),
    Tool(
        "Axolotl",
        "axolotl",
        "axolotl",
        _setting,
        "sequence_len",
        {
            "batch_size": "micro_batch_size",
            "eval_batch_size": "eval_batch_size",
            "mask_maker": "Axolotl",
            "find_answer": "check the dataset's roles_to_train",
            "keep_stop": "set the dataset's train_on_eos to turn",
            "add_stop": "set chat_template to the one that belongs to this model",
            "eos": "eos_token under special_tokens",
            "resize": "list the tokens under tokens or special_tokens",
            "train_embedding": "add embed_tokens and lm_head to lora_modules_to_save",
            "train_output": "add lm_head to lora_modules_to_save",
            "train_head": "add the head to lora_modules_to_save",
            "save_beside": "list their modules in lora_modules_to_save",
            "unfreeze": "check that unfrozen_parameters or lora_target_modules matches some of them",
        },
    ),
    Tool(
        "Unsloth",
        "unsloth",
        r"unsloth(_zoo|_compiled_cache)?|Unsloth\w+Trainer",
        _setting,
        _unsloths_name,
        {
            "train_embedding": 'pass modules_to_save=["embed_tokens", "lm_head"] to get_peft_model',
            "train_output": 'pass modules_to_save=["lm_head"] to get_peft_model',
        },
        prepares_rows=False,
        keeps_the_meaning=True,
    ),
)


def owning(module: str) -> Tool:
    """Return the tool whose code is in this module."""
    return next((tool for tool in TOOLS if re.fullmatch(tool.modules, module.partition(".")[0])), NONE)


def of(trainer: object) -> Tool:
    return next((tool for cls in type(trainer).__mro__ if (tool := owning(cls.__module__)) is not NONE), NONE)


def length_setting(trainer: Any) -> str:
    """Return the name under which the user sets the limit on the tokens of a row."""
    name = of(trainer).limit_name
    return name if isinstance(name, str) else name(trainer)
