"""Sends a real signal, whose handler raises, at each place in rlguard that an action reaches."""

import contextlib
import os
import signal
import sys

import rlguard

_PACKAGE = os.path.dirname(rlguard.__file__) + os.sep


@contextlib.contextmanager
def handled_by(handler):
    before = signal.signal(signal.SIGUSR1, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGUSR1, before)


def at_each_place(action, install, kind, choose=list):
    """Returns how many lines were interrupted, and those from which the exception did not come out.

    `install` runs before each try, and `choose` picks from the lines.
    """
    reached, interrupted, swallowed = {}, 0, []
    install()
    _traced(action, lambda place: reached.setdefault(place))
    for place in choose(list(reached)):
        raised, escaped = _interrupted_at(place, action, install, kind)
        interrupted += raised is not None
        swallowed += [place] if raised is not escaped else []
    return interrupted, swallowed


def _interrupted_at(place, action, install, kind):
    raised = [None]

    def handler(number, frame):
        raised[0] = kind("preempted")
        raise raised[0]

    install()
    with handled_by(handler):
        try:
            _traced(action, lambda here: here == place and signal.raise_signal(signal.SIGUSR1))
        except kind as error:
            return raised[0], error
    return raised[0], None


def _traced(action, on_line):
    """Python stops tracing at the first exception from here."""

    def trace(frame, event, _):
        if not frame.f_code.co_filename.startswith(_PACKAGE):
            return None
        if event == "line":
            on_line((frame.f_code.co_filename.removeprefix(_PACKAGE), frame.f_lineno))
        return trace

    sys.settrace(trace)
    try:
        action()
    finally:
        sys.settrace(None)
