"""Watches DeepSpeed's ZeRO-1 and ZeRO-2 optimizer for a gradient that it lets go of before any step has used it.

DeepSpeed adds to a gradient in place, which raises the tensor's version. A tensor that is no longer held after a
backward pass, and whose version has not moved, was replaced. No value is read, so there is no GPU sync.
"""

from dataclasses import dataclass
from typing import Any

from rlguard.rules.base import Fault
from rlguard.rules.learning import lost_gradient
from rlguard.rules.repairs import Edits, set_item

EARLY_BOUNDARY = "DeepSpeed took a micro-batch for a step's last, and another came before the step"
_WHOLE, _OWN_PART = "all_grad_tensors", "averaged_gradients"
"""Where it keeps each group's gradient: whole tensors between micro-batches, and this rank's part after the last."""


@dataclass
class _Held:
    place: str
    tensors: list[Any]
    version: int


class Pending:
    """The gradients that an engine holds just before a backward pass."""

    def __init__(self, engine: Any) -> None:
        self._engine = engine
        partitioned = hasattr(engine, "zero_optimization_stage") and engine.zero_optimization_stage() in (1, 2)
        self._before = _held(engine.optimizer) if partitioned else {}

    def __bool__(self) -> bool:
        return bool(self._before)

    def check(self, cause: str, fix: str) -> Fault | None:
        """Judge the pass that has just ended. `cause` and `fix` apply if DeepSpeed took an earlier one for the last."""
        engine = self._engine
        optimizer, after = engine.optimizer, _held(engine.optimizer)
        lost = {
            group: old
            for group, old in self._before.items()
            if group in after
            and after[group].tensors[0] is not old.tensors[0]
            and old.tensors[0]._version == old.version
        }
        if not lost:
            return None

        def add_back() -> Edits:
            return [
                set_item(
                    getattr(optimizer, after[group].place),
                    group,
                    _sum(after[group], old, optimizer.first_offset[group]),
                )
                for group, old in lost.items()
            ]

        if all(old.place == _WHOLE for old in lost.values()):
            import deepspeed

            steps = engine.gradient_accumulation_steps()
            cause = (
                f"DeepSpeed {deepspeed.__version__} does not add up the {steps} micro-batches of a step at this stage"
            )
            fix = "use ZeRO-1 or ZeRO-3, or another DeepSpeed release"
        # Muon's gradient has been made orthogonal by now, so a sum would be wrong.
        summable = "muon" not in type(optimizer.optimizer).__name__.lower()
        return lost_gradient.found(int(engine.zero_optimization_stage()), cause, fix, add_back if summable else None)


def _held(optimizer: Any) -> dict[int, _Held]:
    return {
        group: _Held(place, tensors, tensors[0]._version)
        for place in (_OWN_PART, _WHOLE)
        for group, tensors in getattr(optimizer, place, {}).items()
        if tensors
    }


def _sum(new: _Held, old: _Held, first_offset: int) -> list[Any]:
    """A rank's part starts `first_offset` into its first tensor, ends inside its last, and may have padding after."""
    offset = first_offset if (old.place, new.place) == (_WHOLE, _OWN_PART) else 0
    total = list(new.tensors)
    for at, earlier in enumerate(old.tensors[: len(total)]):
        start = 0 if at else offset
        total[at] = total[at] + earlier.reshape(-1)[start : start + total[at].numel()].view_as(total[at])
    return total
