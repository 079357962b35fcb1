"""Follows an optimizer's learning rate over a run, and tells whether its warm-up is over."""

from typing import Any


class Rates:
    """Each is the highest of the parameter groups, and None for an optimizer that sets its own."""

    now: float | None = None
    highest: float | None = None
    base: float | None = None
    group = 0
    """This one has the highest rate."""
    is_full = True
    _has_risen = _has_peaked = False

    def note(self, optimizer: Any) -> None:
        groups, before = getattr(optimizer, "param_groups", ()), self.now
        self.now = now = _highest(groups, "lr")
        if now is None or now == before:
            self.is_full |= not self.base
            return
        self.group = [each.get("lr") is now for each in groups].index(True)
        if before is None:
            self.base = _highest(groups, "initial_lr")
        self.highest = max(now, self.highest or 0.0)
        self._has_risen |= before is not None and now > before
        # A rate that only falls from far below its base is that of a run which has resumed late in its decay.
        self._has_peaked |= before is not None and now < before and (self._has_risen or self.is_full)
        # Without a base to go by, a rate that rises is still warming up.
        self.is_full = self._has_peaked or (now >= self.base / 2 if self.base else before is None)


def _highest(groups: Any, key: str) -> float | None:
    highest = None
    for group in groups:
        # A tensor would have to be read from the GPU.
        if isinstance(rate := group.get(key), (float, int)) and (highest is None or rate > highest):
            highest = rate
    return highest


def bases(optimizer: Any, scheduler: Any) -> list[float]:
    """Return each group's rate as the user has set it. A schedule's own decay leaves that as it is."""
    scheduler = getattr(scheduler, "scheduler", scheduler)  # accelerate wraps it
    in_groups = [group.get("initial_lr") for group in getattr(optimizer, "param_groups", ())]
    rates = getattr(scheduler, "base_lrs", None) or in_groups
    return list(rates) if all(isinstance(each, (int, float)) for each in rates) else []


def changed(asked: list[float], used: list[float]) -> dict[str, float]:
    """Return the fields of a Resume, for the first group whose rate a load has replaced."""
    pairs = zip(asked, used, strict=True) if len(asked) == len(used) else ()
    return next(({"asked_rate": before, "used_rate": after} for before, after in pairs if before != after), {})
