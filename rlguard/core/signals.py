"""Tells the exception of a user's signal handler from a bug of rlguard's.

Python runs a handler in whatever code is under way, so its exception can come out of any line of a guard. Every
`except` in a training process that does not raise again must call `pass_on` first.
"""

import contextlib
import inspect
import itertools
import signal
import traceback
from collections.abc import Iterator
from types import FrameType

_LONGEST_CHAIN = 20


def pass_on(error: BaseException) -> None:
    """Raise a signal handler's exception again. Return for any other."""
    if (raised := from_a_handler(error)) is not None:
        raise raised


def from_a_handler(error: BaseException | None) -> BaseException | None:
    """Return the handler's exception, if this is one or was raised from one."""
    handlers = (signal.getsignal(number) for number in signal.valid_signals())
    installed = [getattr(getattr(each, "func", each), "__code__", None) for each in handlers if callable(each)]
    for _ in range(_LONGEST_CHAIN):
        if error is None:
            break
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        # A handler may have removed itself, or deleted its arguments, so either sign is enough.
        calls = itertools.pairwise(frames)
        if any(frame.f_code in installed or _was_handed(frame, interrupted) for interrupted, frame in calls):
            return error
        error = error.__cause__
    return None


@contextlib.contextmanager
def suppress(*kinds: type[Exception]) -> Iterator[None]:
    """Ignore exceptions of these kinds, unless a signal handler raised them."""
    try:
        yield
    except kinds as error:
        pass_on(error)


def _was_handed(frame: FrameType, interrupted: FrameType) -> bool:
    """Return whether the frame's function got a number and the frame before it, as a handler does."""
    names = inspect.getargs(frame.f_code)
    arguments = [frame.f_locals.get(name) for name in names.args]
    if type(rest := frame.f_locals.get(names.varargs or "")) is tuple:
        arguments += rest
    return any(type(number) is int and given is interrupted for number, given in itertools.pairwise(arguments))
