"""Who called a guarded function."""

from types import FrameType

from rlguard.runtime.call import Call


def nearest(call: Call) -> FrameType | None:
    return next(call.callers(), None)


def describe(frame: FrameType | None) -> str:
    if frame is None:
        return "an unknown caller"
    return f"{frame.f_globals.get('__name__', '?')}.{frame.f_code.co_name}, line {frame.f_lineno}"


def derives_from(instance: object, package: str) -> bool:
    return any(cls.__module__.partition(".")[0] == package for cls in type(instance).__mro__)


def defined_in(method: object, *packages: str) -> bool:
    """Whether a method is the framework's own, and no override whose behaviour is unknown."""
    return getattr(method, "__module__", "").partition(".")[0] in packages
