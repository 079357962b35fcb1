"""An optimizer's learning rate over a run, and whether its warm-up is over."""

from typing import Any


class Rates:
    """Each is the highest of the parameter groups, and None for an optimizer that sets its own."""

    now: float | None = None
    highest: float | None = None
    base: float | None = None
    is_full = True
    _has_fallen = False

    def note(self, optimizer: Any) -> None:
        groups, before = getattr(optimizer, "param_groups", ()), self.now
        self.now = now = _highest(groups, "lr")
        if before is None:
            self.base = _highest(groups, "initial_lr")
        if now is None or now == before:
            self.is_full = now is None or self._has_fallen or now >= (self.base or 0) / 2
            return
        self.highest = max(now, self.highest or 0.0)
        self._has_fallen |= before is not None and now < before
        near_base = now >= (self.base or 0) / 2
        # Without a base to go by, a rate that rises is still warming up.
        self.is_full = self._has_fallen or (near_base and (before is None or bool(self.base)))


def _highest(groups: Any, key: str) -> float | None:
    # A tensor would have to be read from the GPU.
    return max([float(rate) for group in groups if isinstance(rate := group.get(key), (int, float))], default=None)
