"""Knows which methods of a trainer's class are out of the guards' reach. It guards some again, and names the rest."""

import weakref
from collections.abc import Callable

from rlguard.events import Part
from rlguard.patch import wrappers
from rlguard.patch.binding import Binding

_UNSEEN: dict[Part, str] = {
    "datasets": "rlguard has not seen how its rows were prepared",
    "batches": "no rule has seen one of its batches",
    "generation": "no rule has seen what it generates",
    "rewards": "no rule has seen its rewards",
    "steps": "no rule has seen an optimizer step",
    "checkpoints": "rlguard has not read what it saves",
}
Wrap = Callable[[type], None]
_guarded: "weakref.WeakKeyDictionary[type, dict[Binding, Wrap]]" = weakref.WeakKeyDictionary()


def note_guarded(cls: type, binding: Binding, wrap_in: Wrap) -> None:
    """`wrap_in` puts the hook on another class's method of that name."""
    _guarded.setdefault(cls, {})[binding] = wrap_in


def guard_replacements(trainer: object) -> None:
    lineage = type(trainer).__mro__
    for cls in lineage:
        for binding, wrap_in in _guarded.get(cls, {}).items():
            for each in lineage if binding.target.replaceable else ():
                wrap_in(each)


def why_unchecked(trainer: object, part: Part) -> str:
    """Name a method through which rlguard would see that part, if the trainer's class has put it out of reach."""
    for cls in type(trainer).__mro__:
        for binding in _guarded.get(cls, ()):
            shows_it = any(part in event().parts for event in binding.hook.emits)
            if shows_it and (change := _change_to(type(trainer), cls, binding.target.function_name)):
                return f"{_UNSEEN[part]}; {change}"
    return _UNSEEN[part]


def _change_to(trainer: type, guarded: type, name: str) -> str:
    if not _is_guarded(vars(guarded).get(name)):
        return f"{guarded.__name__}.{name} has been {'replaced' if name in vars(guarded) else 'deleted'}"
    definer = next(cls for cls in trainer.__mro__ if name in vars(cls))
    return "" if _is_guarded(vars(definer)[name]) else f"it takes {name} from {definer.__name__}"


def _is_guarded(method: object) -> bool:
    return any(map(wrappers.is_ours, wrappers.of(method)))
