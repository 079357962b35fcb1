"""Tells which release of a package is installed. That never decides whether to attach."""

import functools
import re
from importlib import metadata

from rlguard import supported


def distribution(package: str) -> str:
    return supported.DISTRIBUTIONS.get(package, package)


@functools.cache
def version(package: str) -> str | None:
    try:
        return metadata.version(distribution(package))
    except metadata.PackageNotFoundError:
        return None


def label(package: str) -> str:
    return f"{distribution(package)} {version(package) or '(version unknown)'}"


def is_at_least(package: str, oldest: str) -> bool:
    return _numbers(version(package) or "0") >= _numbers(oldest)


def is_at_most(package: str, newest: str | None) -> bool:
    """Without a version, a package is taken to be a checkout of the newest code."""
    return newest is None or (version(package) is not None and _numbers(version(package) or "") <= _numbers(newest))


def _numbers(text: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", text)[:3]]
