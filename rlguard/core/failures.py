"""Gives an exception's type and place, without its text, which may quote training data."""

import errno
import os
import re
import traceback
from collections.abc import Iterator, Mapping
from types import MappingProxyType

from rlguard import supported
from rlguard.core import code_places
from rlguard.core.code_places import Frame
from rlguard.rules.rewards.failed_rollout import INSTALLED

_FRAME = re.compile(r'^  File "(.+)", line (\d+), in (\S+)$', re.M)
_A_STOP = re.compile(r"^rlguard\.GuardError: rlguard\[([^\]\s]+)\]", re.M)
_LONGEST_CHAIN = 20
_ON_THE_HOST = re.compile(r"DefaultCPUAllocator: (can't allocate|not enough) memory|std::bad_alloc")
_ON_A_GPU = re.compile(r"\b(CUDA|HIP|XPU|NPU|MPS)( error:| backend)? out of memory|_STATUS_ALLOC_FAILED")


def origin(error: BaseException) -> BaseException:
    """Ray hands on a worker's exception inside one of its own."""
    while any(cls.__name__ == "RayTaskError" for cls in type(error).__mro__):
        error = vars(error)["cause"]
    return error


def rule_that_stopped_an_actors_start(error: BaseException) -> str:
    """Of an exception in an actor's `__init__`, Ray keeps only the text."""
    found = type(error).__name__ == "ActorDiedError" and _A_STOP.search(str(vars(error).get("error_msg")))
    return found[1] if found else ""


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """Give the exception, and those from which it was raised."""
    for _ in range(_LONGEST_CHAIN):
        if error is None:
            return
        yield error
        error = origin(error).__cause__ or (None if error.__suppress_context__ else error.__context__)


def describe(error: BaseException, threads: Mapping[str, str] = MappingProxyType({})) -> str:
    """The place is the deepest one in the user's own code, if there is any.

    asyncio drops the traceback of a TimeoutError from a thread or an actor. `threads` says what a function waits for.
    """
    kind, frames = type(origin(error)).__name__, _frames(error)
    if not frames:
        return kind
    if kind == "TimeoutError" and frames[-1][2] in threads:
        return f"{kind} in {threads[frames[-1][2]]}"
    path, line, function = _deepest_of_the_users(frames)
    return f"{kind} at {os.path.basename(path)}:{line} in {function}" + (
        "" if code_places.is_users(path) else INSTALLED
    )


def place(error: BaseException) -> str:
    """Return the user's file and line from which it came, or else a library's."""
    frames = _frames(error)
    return code_places.name(_deepest_of_the_users(frames)) if frames else ""


def follows_from_another_process(error: BaseException) -> bool:
    """Return whether it only says that another process has died, or has not come in time."""
    said = (f"{type(each).__name__}: {_text(each)}" for each in map(origin, causes(error)))
    return any(re.search(supported.LOST_PROCESSES, each) for each in said)


def lacking_memory(error: BaseException) -> str:
    """Return "host" or "GPU" for an allocation that has failed there, and "" for any other exception."""
    for each in map(origin, causes(error)):
        is_named = type(each).__name__ == "OutOfMemoryError"
        text = _text(each) if is_named or isinstance(each, RuntimeError) else ""
        if _ON_A_GPU.search(text):
            return "GPU"
        is_refused = isinstance(each, OSError) and each.errno == errno.ENOMEM
        if is_named or is_refused or isinstance(each, MemoryError) or _ON_THE_HOST.search(text):
            return "host"
    return ""


def _text(error: BaseException) -> str:
    """`str` would run the code of the user's exception class."""
    return next((each for each in error.args if type(each) is str), "")


def _deepest_of_the_users(frames: list[Frame]) -> Frame:
    return ([frame for frame in frames if code_places.is_users(frame[0])] or frames)[-1]


def _frames(error: BaseException) -> list[Frame]:
    walked = traceback.walk_tb(error.__traceback__)
    here = [(frame.f_code.co_filename, line, frame.f_code.co_name) for frame, line in walked]
    return code_places.telling(_remote_frames(error)) or code_places.telling(here)


def _remote_frames(error: BaseException) -> list[Frame]:
    """Only the text of a worker's traceback comes along, and that ends with the exception's own text."""
    if (cause := origin(error)) is error:
        return []
    stack = str(error)
    found = _FRAME.findall((str(cause) and stack.rpartition(str(cause))[0]) or stack)
    return [(path, int(line), function) for path, line, function in found]
