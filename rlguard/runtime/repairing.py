"""Applies a repair's edits: all of them, or none."""

import operator
from collections.abc import Callable
from typing import Any

from rlguard.rules.repairs import Edit, Edits

_ABSENT = object()


class OriginalFailed(Exception):
    """The framework's function raised when a plan ran it. There is then no repair, and no bug of rlguard's."""


def apply(edits: Edits) -> None:
    made: list[tuple[Edit, object]] = []
    try:
        for edit in edits:
            before = _read(edit)
            _write(edit, edit.value)
            made.append((edit, before))
    except BaseException:
        for edit, before in reversed(made):
            _write(edit, before)
        raise


def _read(edit: Edit) -> object:
    if edit.is_item:
        return edit.owner[edit.key] if edit.key in edit.owner else _ABSENT  # noqa: SIM401 (not only dicts)
    return getattr(edit.owner, edit.key, _ABSENT)


def _write(edit: Edit, value: object) -> None:
    put: Callable[[Any, Any, Any], None] = operator.setitem if edit.is_item else setattr
    remove: Callable[[Any, Any], None] = operator.delitem if edit.is_item else delattr
    if value is _ABSENT:
        remove(edit.owner, edit.key)
    else:
        put(edit.owner, edit.key, value)
