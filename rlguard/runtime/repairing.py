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
            owner, key = edit.owner, edit.key
            if edit.is_item:
                before = owner[key] if key in owner else _ABSENT  # noqa: SIM401 (not only dicts)
                owner[key] = edit.value
            else:
                before = getattr(owner, key, _ABSENT)
                setattr(owner, key, edit.value)
            made.append((edit, before))
    except BaseException:
        for edit, before in reversed(made):
            _undo(edit, before)
        raise


def _undo(edit: Edit, before: object) -> None:
    put: Callable[[Any, Any, Any], None] = operator.setitem if edit.is_item else setattr
    remove: Callable[[Any, Any], None] = operator.delitem if edit.is_item else delattr
    if before is _ABSENT:
        remove(edit.owner, edit.key)
    else:
        put(edit.owner, edit.key, before)
