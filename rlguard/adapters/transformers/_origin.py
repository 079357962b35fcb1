"""Tells which of TRL's trainers a class is, and whether a method is upstream's, a tool's or the user's."""

import dis
import functools
import importlib
from collections.abc import Callable
from types import CodeType, FrameType, FunctionType, MethodType
from typing import Any

from rlguard.adapters import _callers
from rlguard.adapters.datasets import _tables
from rlguard.adapters.transformers import _tools
from rlguard.core import signals
from rlguard.patch import patching, wrappers

GUARDED = {
    "sft": "SFTTrainer",
    "dpo": "DPOTrainer",
    "reward-trainer": "RewardTrainer",
    "kto": "KTOTrainer",
    "cpo": "CPOTrainer",
    "orpo": "ORPOTrainer",
    "grpo": "GRPOTrainer",
    "rloo": "RLOOTrainer",
    "online-dpo": "OnlineDPOTrainer",
    "sdpo": "SDPOTrainer",
    "async-grpo": "AsyncGRPOTrainer",
}
"""By the tag that each puts on its model card, which a copy of its source keeps."""
_UNTAGGED = {
    "grpo": {"_generate_and_score_completions", "_calculate_rewards"},
    "dpo": {"_prepare_dataset", "compute_ref_log_probs"},
}
LOSS = ("training_step", "compute_loss", "_compute_loss", "compute_loss_func", "_prepare_inputs", "get_batch_samples")
LOADER = ("get_train_dataloader", "_get_dataloader", "_get_train_sampler")
_UPSTREAM = ("trl", "transformers", *_callers.DECORATORS)
_OPERANDS = {*dis.hasconst, *dis.hasname, *dis.haslocal, *dis.hasfree, *dis.hascompare, dis.opmap.get("BINARY_OP")}


def kinds(cls: type) -> list[str]:
    """Return the kinds of TRL trainer that the class and its ancestors are, nearest first."""
    return [kind for each in cls.__mro__ if (kind := _own_kind(each))]


def original_of(cls: type) -> str | None:
    if cls.__module__.partition(".")[0] == "trl" or len(kinds(cls)) != 1:
        return None
    return GUARDED.get(_own_kind(cls))


def is_trl(trainer: object) -> bool:
    return _callers.derives_from(trainer, "trl") or bool(kinds(type(trainer)))


def copys_module(trainer: object) -> str:
    """Return the module of the copy from which the trainer derives, or ''."""
    return copy.__module__ if (copy := _copy_behind(trainer)) else ""


def is_helper(trainer: object, function: Any, *starts: str) -> bool:
    """Return whether it is a function of TRL's, or of the copy's, whose name starts in one of these ways."""
    home = wrappers.home(function)
    known = home.startswith("trl.") or (home and home == copys_module(trainer))
    return bool(known) and function.__name__.startswith(starts)


def users_code(trainer: object, *names: str) -> str:
    """Return the first of these methods that is the user's, or ''."""
    return next((name for name in names if _tools.NONE in _authors(trainer, name)), "")


def tools_code(trainer: object, *names: str) -> str:
    """Say why a repair is held back, if one of these methods is a tool's, whose effect is not known. Otherwise ''."""
    found = ((name, tool) for name in names for tool in _authors(trainer, name) if tool is not _tools.NONE)
    return next((f"{tool.name}'s {name} comes after this check" for name, tool in found), "")


def own_callback(trainer: Any, *events: str) -> str:
    """Return the first of these events that a callback of the user's acts on, or ''. A tool's does not count."""
    classes: list[Any] = [type(each) for each in trainer.callback_handler.callbacks]
    return next((event for event in events for cls in classes if _acts_on(cls, event)), "")


def collators_authors(trainer: Any) -> list[_tools.Tool]:
    """Return the `authors_of` the trainer's collator. That of a copy counts as upstream's."""
    collator = trainer.data_collator
    if isinstance(collator, (functools.partial, FunctionType, MethodType)):
        return authors_of(collator)
    if type(collator).__module__ == copys_module(trainer) and type(collator).__name__.startswith("DataCollatorFor"):
        return []
    return [
        each
        for method in (type(collator).__call__, getattr(collator, "torch_call", None))
        for each in authors_of(method)
    ]


def rows_in(dataset: object) -> int | None:
    return len(dataset) if _tables.is_table(dataset) else None  # type: ignore[arg-type]


def is_stock(trainer: object, *names: str) -> bool:
    """Return whether these methods are known to do what upstream's do."""
    return not any(_authors(trainer, name) for name in names)


def authors_of(function: Any, is_a_copy: Callable[[CodeType], bool] = lambda _: False) -> list[_tools.Tool]:
    """Return the tools that have changed what a function of upstream's does. NONE stands for the user."""
    found = []
    for layer in wrappers.of(function.func if isinstance(function, functools.partial) else function):
        home = wrappers.home(layer)
        if home.partition(".")[0] in _UPSTREAM or (tool := _tools.owning(home)).keeps_the_meaning:
            continue
        if callable(layer) and not (home and is_a_copy(layer.__code__)):
            found.append(tool)
    return found


def is_trls_frame(trainer: object, name: str, frame: FrameType | None) -> bool:
    """Return whether the frame runs TRL's own code for that method, whatever a subclass has put around it."""
    home = frame.f_globals.get("__name__", "") if frame else ""
    if home.partition(".")[0] == "trl" or _tools.owning(home).keeps_the_meaning:
        return True
    return frame is not None and _is_unchanged_copy(trainer, name, frame.f_code)


@functools.lru_cache(maxsize=256)
def _acts_on(callback: type, event: str) -> bool:
    return _tools.NONE in authors_of(getattr(callback, event, None))


def _authors(trainer: object, name: str) -> list[_tools.Tool]:
    return authors_of(getattr(trainer, name, None), lambda code: _is_unchanged_copy(trainer, name, code))


def _own_kind(cls: type) -> str:
    tags = vars(cls).get("_tag_names")
    if isinstance(tags, (list, tuple)) and len(tags) > 1 and tags[0] == "trl":
        return str(tags[1])
    return next((kind for kind, methods in _UNTAGGED.items() if methods <= vars(cls).keys()), "")


def _copy_behind(trainer: object) -> type | None:
    return next((cls for cls in type(trainer).__mro__ if original_of(cls)), None)


def _is_unchanged_copy(trainer: object, name: str, code: CodeType) -> bool:
    copy = _copy_behind(trainer)
    original = wrappers.of(getattr(_trls_class(original_of(copy)), name, None)) if copy else []
    return bool(original) and _outline(code) == _outline(original[-1].__code__)


@functools.cache
def _trls_class(name: str) -> type | None:
    """The copy may have taken its place in every module, but it is still a subclass of Trainer."""
    from transformers import Trainer

    with signals.suppress(Exception):
        importlib.import_module(f"trl.trainer.{name.removesuffix('Trainer').lower()}_trainer")
    known = patching.subclasses_of(Trainer)
    return next((cls for cls in known if cls.__name__ == name and cls.__module__.startswith("trl.")), None)


@functools.lru_cache(maxsize=256)
def _outline(code: CodeType) -> tuple[object, ...]:
    """Return what the code does, without its layout, comments and docstring, or the name of its class."""
    operands = [step.argval for step in dis.get_instructions(code) if step.opcode in _OPERANDS]
    return tuple(
        _outline(each) if isinstance(each, CodeType) else each
        for each in operands
        if not (isinstance(each, str) and "Trainer" in each)
    )
