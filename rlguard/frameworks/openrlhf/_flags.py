"""OpenRLHF's settings, which went from --max_len to --data.max_len in 0.10."""

import functools
import importlib.util
from typing import Any

_FLAT_NAMES = {
    "eval.dataset": "eval_dataset",
    "train.batch_size": "train_batch_size",
    "train.micro_batch_size": "micro_train_batch_size",
}


def flag(dotted: str) -> str:
    return f"--{dotted}" if _flags_are_dotted() else f"--{_flat(dotted)}"


def value(args: Any, dotted: str) -> Any:
    section, _, name = dotted.partition(".")
    return getattr(getattr(args, section, None), name, getattr(args, _flat(dotted), None))


def _flat(dotted: str) -> str:
    return _FLAT_NAMES.get(dotted, dotted.partition(".")[2])


@functools.cache
def _flags_are_dotted() -> bool:
    """That module turns dotted flags into nested settings."""
    return importlib.util.find_spec("openrlhf.utils.config") is not None
