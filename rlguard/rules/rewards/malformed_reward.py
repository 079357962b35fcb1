from collections.abc import Callable, Mapping, Sequence, Sized
from numbers import Real
from typing import Any

from rlguard.rules.base import Fault, Rule, counted, quoted

RULE = Rule("malformed-reward", "raise", "rewards", "A reward is not one number for each response")


def is_number(value: Any) -> bool:
    if isinstance(value, Real):
        return True
    if hasattr(value, "numel"):
        return bool(value.numel() == 1)
    return hasattr(value, "__float__") and getattr(value, "shape", ()) == ()


def check_count(returned: Any, expected: int, source: str) -> Fault | None:
    if isinstance(returned, Sized) and not isinstance(returned, (str, Mapping)) and getattr(returned, "ndim", 1) > 0:
        if len(returned) == expected:
            return None
        what = counted(len(returned), "reward")
    elif hasattr(returned, "__next__"):  # an iterator, which only its consumer may read
        return None
    else:
        what = _kind(returned)
    return _fault(f"got {what} for {counted(expected, 'response')}", (), source, f"a list of {expected} floats")


def check_each(rewards: Sequence[Any], source: str, valid: Callable[[Any], bool] = is_number) -> Fault | None:
    rows = [row for row, reward in enumerate(rewards) if not valid(reward)]
    if not rows:
        return None
    what = f"{len(rows)} of {len(rewards)} rewards are not numbers; the first is {_kind(rewards[rows[0]])}"
    return _fault(what, rows, source, "a float for each response")


def check_one(reward: Any, source: str, row: int | None = None) -> Fault | None:
    if is_number(reward):
        return None
    return _fault(f"a reward is {_kind(reward)}, not a number", () if row is None else [row], source, "a float")


def check_envelope(returned: Any, key: str, source: str) -> Fault | None:
    """Check the answer of a function that must return its rewards under a key."""
    wanted = f"a dict with the key {key!r}"
    if not isinstance(returned, Mapping):
        return _fault(f"got {_kind(returned)}, not {wanted}", (), source, wanted)
    if key not in returned:
        return _fault(f"got a dict whose keys are {quoted(returned) or 'none'}", (), source, wanted)
    return check_one(None, source) if returned[key] is None else None


def unloggable(key: str, value: Any, source: str) -> Fault:
    what = f"the extra log {quoted([key])} is {_kind(value)}, not a number"
    return _fault(what, (), source, "only numbers in extra_logs")


def _kind(value: Any) -> str:
    return "None" if value is None else f"a value of type {type(value).__name__}"


def _fault(what: str, rows: Sequence[int], source: str, wanted: str) -> Fault:
    return Fault(RULE, what=what, rows=rows, cause=f"{source} returned that", fix=f"return {wanted}", variant=source)
