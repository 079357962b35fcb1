"""Applies a repair's edits: all of them, or none."""

import operator
from collections.abc import Callable
from typing import Any

from rlguard.rules.repairs import ABSENT, Edit, Edits


class OriginalFailed(Exception):
    """The framework's function raised when a plan ran it. There is then no repair, and no bug of rlguard's."""


def apply(edits: Edits) -> None:
    made: list[tuple[Edit, object]] = []
    try:
        for edit in edits:
            before = _get(edit)
            _put(edit, edit.value)
            made.append((edit, before))
    except BaseException:
        for edit, before in reversed(made):
            _put(edit, before)
        raise


def _get(edit: Edit) -> object:
    if edit.is_item:
        return edit.owner[edit.key] if edit.key in edit.owner else ABSENT  # noqa: SIM401 (not only dicts)
    return getattr(edit.owner, edit.key, ABSENT)


def _put(edit: Edit, value: object) -> None:
    put: Callable[[Any, Any, Any], None] = operator.setitem if edit.is_item else setattr
    remove: Callable[[Any, Any], None] = operator.delitem if edit.is_item else delattr
    if value is ABSENT:
        remove(edit.owner, edit.key)
    else:
        put(edit.owner, edit.key, value)
