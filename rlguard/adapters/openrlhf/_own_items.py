"""Reads a subclass's own items from a twin of the dataset, so that the user's object keeps its state."""

import contextlib
import copy
import inspect
import pickle
import random
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any

from rlguard.core import signals

_SHARED = ("tokenizer", "strategy", "apply_chat_template", "prompts", "chosens", "rejects", "extras")
"""These are OpenRLHF's own attributes. They are large, and reading an item leaves them alone."""
_LIBRARIES = ("openrlhf", "torch", "typing", "builtins")
_STATELESS = (ModuleType, type, str, bytes, int, float, type(None))


class Twin:
    def __init__(self, dataset: Any) -> None:
        self.dataset = object.__new__(type(dataset))
        own = {name: value for name, value in vars(dataset).items() if name not in _SHARED}
        vars(self.dataset).update(vars(dataset), **copy.deepcopy(own))
        self._state = self._pickled()

    @classmethod
    def of(cls, dataset: Any) -> "Twin | None":
        """Return None if the subclass's code can reach state that a twin would share."""
        classes = [each for each in type(dataset).__mro__ if each.__module__.partition(".")[0] not in _LIBRARIES]
        members = [value for each in classes for name, value in vars(each).items() if not _is_bookkeeping(name)]
        if not members or not all(map(_is_self_contained, members)):
            return None
        with signals.suppress(Exception):  # an open file or a lock cannot be copied
            return cls(dataset)
        return None

    def has_changed(self) -> bool:
        """If reading changes it, its later items may differ from these."""
        return self._pickled() != self._state

    def _pickled(self) -> bytes:
        return pickle.dumps({name: value for name, value in vars(self.dataset).items() if name not in _SHARED})


@contextlib.contextmanager
def random_state_left_as_found() -> Iterator[None]:
    import numpy as np
    import torch

    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def _is_bookkeeping(name: str) -> bool:
    """Say whether it is one of Python's own entries, or a method that reading an item never calls."""
    return name == "collate_fn" or (name.startswith("__") and name != "__getitem__")


def _is_self_contained(member: object) -> bool:
    if not isinstance(member, FunctionType):
        return isinstance(member, _STATELESS)
    reached = inspect.getclosurevars(member)
    return all(isinstance(value, _STATELESS) for value in (*reached.nonlocals.values(), *reached.globals.values()))
