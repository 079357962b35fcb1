"""Guards classes that copy a trainer's source, as if they were that trainer."""

import functools
from collections.abc import Sequence
from types import ModuleType

from rlguard.events import Part
from rlguard.patch import patching, watch
from rlguard.patch.binding import Binding
from rlguard.patch.host import Copies

_LOOKING = "_rlguard_looks_for_copies"
_GAPS = "_rlguard_gaps"


def look_for(copies: Copies, module: ModuleType, bindings: Sequence[Binding]) -> None:
    base = vars(module).get(copies.base.partition(":")[2])
    if isinstance(base, type) and _LOOKING not in vars(base):
        setattr(base, _LOOKING, True)
        patching.for_each_subclass(base, functools.partial(watch.contained, _attach, copies, bindings))


def gaps_in(cls: type) -> dict[str, list[Part]]:
    """Return why hooks that fit the original did not fit this copy or its parent, with the parts that they watch."""
    return getattr(cls, _GAPS, {})


def _attach(copies: Copies, bindings: Sequence[Binding], cls: type) -> None:
    original = copies.original_of(cls)
    if original is None:
        return
    gaps: dict[str, list[Part]] = {}
    # Where a class has moved between releases, the target that this release has comes first.
    for binding in sorted(bindings, key=lambda binding: not binding.target.is_expected):
        if binding.target.class_name != original:
            continue
        try:
            if patching.patch(cls, binding) and binding.state != "active":
                binding.become("active", f"on {cls.__qualname__}, a copy")
        except patching.TargetMissing as missing:
            if binding.target.is_expected:
                gaps.setdefault(str(missing), []).extend(binding.unit.parts)
    setattr(cls, _GAPS, gaps)
