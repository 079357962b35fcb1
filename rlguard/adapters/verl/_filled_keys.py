"""The reward keys whose gaps rlguard has filled. A worker may fill them, and the trainer average them."""

from collections.abc import Iterable

from rlguard.adapters.ray._mailbox import RayBoard
from rlguard.core import runs

_TOPIC = "filled reward keys"


def note(keys: Iterable[str]) -> None:
    known = _in_this_process()
    for key in set(keys) - known:
        known.add(key)
        RayBoard().put(f"{_TOPIC}/{key}", key)


def of_the_job() -> set[str]:
    return _in_this_process() | set(RayBoard().under(_TOPIC))


def _in_this_process() -> set[str]:
    known: set[str] = runs.of(None).memory(_TOPIC, set)
    return known
