"""Guards classes that copy a trainer's source, as if they were that trainer."""

import functools
from collections.abc import Sequence
from types import ModuleType

from rlguard.core.host import Copies
from rlguard.patch import patching, watch
from rlguard.patch.binding import Binding

_LOOKING = "_rlguard_looks_for_copies"
_GAPS = "_rlguard_gaps"


def look_for(copies: Copies, module: ModuleType, bindings: Sequence[Binding]) -> None:
    base = vars(module).get(copies.base.partition(":")[2])
    if isinstance(base, type) and _LOOKING not in vars(base):
        setattr(base, _LOOKING, True)
        patching.for_each_subclass(base, functools.partial(watch.contained, _attach, copies, bindings))


def gaps_in(cls: type) -> tuple[str, ...]:
    """Why hooks that fit the original did not fit this copy, or the copy from which it derives."""
    return getattr(cls, _GAPS, ())


def _attach(copies: Copies, bindings: Sequence[Binding], cls: type) -> None:
    original = copies.original_of(cls)
    if original is None:
        return
    gaps: dict[str, None] = {}
    # Where a class has moved between releases, the target that this release has comes first.
    for binding in sorted(bindings, key=lambda binding: not binding.expected):
        if binding.target.class_name != original:
            continue
        try:
            if patching.patch(cls, binding) and binding.state != "active":
                binding.become("active", f"on {cls.__qualname__}, a copy")
        except patching.TargetMissing as missing:
            if binding.expected:
                gaps[str(missing)] = None
    setattr(cls, _GAPS, tuple(gaps))
