"""Says where a process waits: the user's own line first, and never any source or value."""

import itertools
import re
import sys
import traceback
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from types import FrameType
from typing import Any

from rlguard import supported
from rlguard.core import code_places
from rlguard.core.code_places import Frame

Stack = Sequence[Frame]
"""The outermost frame comes first."""
_DEBUGGERS = ("/bdb.py", "/pydevd.py")
_AT_WORK = (("concurrent/futures/thread.py", "run"), ("asyncio/events.py", "_run"))
"""A thread that is below one of these does a job for another thread."""
_MOST_TASKS = 1000


def of_threads() -> dict[int, Stack]:
    return {thread: _walk(frame) for thread, frame in sys._current_frames().items()}


def of_thread(thread: int) -> Stack:
    frame = sys._current_frames().get(thread)
    return _walk(frame) if frame else ()


def of_tasks(tasks: Iterable[Any]) -> list[Stack]:
    """Return what each coroutine awaits, down to the innermost. A task's own `get_stack` gives only the first."""
    found: list[Stack] = []
    for task, _ in zip(tasks, range(_MOST_TASKS), strict=False):
        frames, awaited = [], task.get_coro()
        while (frame := getattr(awaited, "cr_frame", None)) is not None:
            frames.append((frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name))
            awaited = awaited.cr_await
        found.append(tuple(frames))
    return found


def of_users_tasks() -> list[Stack]:
    """Return the stacks of the coroutines, in any thread's event loop, that wait in the user's own code."""
    frames = (frame for top in sys._current_frames().values() for frame, _ in traceback.walk_stack(top))
    loops = [frame.f_locals.get("self") for frame in frames if frame.f_code.co_name == "run_forever"]
    asyncio = sys.modules.get("asyncio")
    tasks = [task for loop in loops if asyncio for task in asyncio.all_tasks(loop)]
    # They are numbered, and an older one is likelier to be waiting for a newer one.
    tasks.sort(key=lambda task: (len(task.get_name()), task.get_name()), reverse=True)
    return [stack for stack in of_tasks(tasks) if any(code_places.is_users(path) for path, *_ in stack)]


def places(threads: Mapping[int, Stack], own: int, tasks: Sequence[Stack] = ()) -> list[str]:
    """Return where the run waits, and where a job that it may be waiting for is. The user's code comes first."""
    jobs = [
        stack
        for thread, stack in threads.items()
        if thread != own and any(path.endswith(end) and name == of for path, _, name in stack for end, of in _AT_WORK)
    ]
    others = Counter(tuple(stack) for stack in (*jobs, *tasks) if code_places.telling(stack))
    likeliest = sorted(others, key=lambda stack: (_distance_to_the_user(stack), -others[stack]))[:1]
    chosen = sorted([threads.get(own, ()), *likeliest], key=_distance_to_the_user)
    return list(dict.fromkeys(filter(None, map(_describe, chosen))))


def place_among_children(children: Iterable[Stack]) -> str:
    """Return where the likeliest is. A forked process still has its parent's frames, and an idle one only its loop."""
    own_parts = (
        tuple(itertools.takewhile(lambda frame: frame[2] != "_bootstrap", reversed(each))) for each in children
    )
    busy = Counter(part[::-1] for part in own_parts if _is_at_work(code_places.telling(part)))
    return _describe(min(busy, key=lambda stack: (_distance_to_the_user(stack), -busy[stack]))) if busy else ""


def _is_at_work(frames: Stack) -> bool:
    return len(frames) > 1 or any(code_places.is_users(path) for path, *_ in frames)


def is_in_a_collective(stack: Stack) -> bool:
    """Return whether its innermost frame is one in which a rank waits for the others."""
    return any(re.search(supported.COLLECTIVES, path) for path, *_ in code_places.telling(stack)[-1:])


def is_debugged(threads: Mapping[int, Stack]) -> bool:
    return any(path.endswith(_DEBUGGERS) and _halts(name) for stack in threads.values() for path, _, name in stack)


def _halts(function: str) -> bool:
    """A debugger's frames also lie under a program that it merely runs."""
    return function in ("trace_dispatch", "callback", "do_wait_suspend") or function.startswith("dispatch_")


def _walk(frame: FrameType) -> Stack:
    frames = [(each.f_code.co_filename, line, each.f_code.co_name) for each, line in traceback.walk_stack(frame)]
    return tuple(reversed(frames))


def _distance_to_the_user(stack: Stack) -> int:
    frames = reversed(code_places.telling(stack))
    return next((depth for depth, (path, *_) in enumerate(frames) if code_places.is_users(path)), sys.maxsize)


def _describe(stack: Stack) -> str:
    """An idle worker has no place."""
    if not (frames := code_places.telling(stack)):
        return ""
    users = [frame for frame in frames if code_places.is_users(frame[0])]
    return ", inside ".join(dict.fromkeys(map(code_places.name, [*users[-1:], frames[-1]])))
