"""Notes what an inference engine returns during a sample of the rollouts, for their Trajectories."""

from collections.abc import Iterable, Sequence
from typing import Any

from rlguard.events import Turn
from rlguard.patch.call import Call

MOST_ROWS = 16
"""Of one batch, so many are compared."""
_CONTEXT = 16
"""So many tokens at the end of a request show where in a row its answer belongs."""
_FIRST = 64
_THEN_EVERY = 31
"""This is a prime, so that the sample does not keep to one place in the batch or the group."""
_EVERY_BATCH = 10


def is_due(memory: dict[str, Any], rollouts: int) -> bool:
    """Count so many rollouts, which begin together, and return whether they are to be compared."""
    calls, seen = memory.get("calls", 0), memory.get("rollouts", 0)
    memory.update(calls=calls + 1, rollouts=seen + rollouts)
    return bool(seen < _FIRST or calls % (_EVERY_BATCH if rollouts > MOST_ROWS else _THEN_EVERY) == 0)


def spread(size: int) -> list[int]:
    """Return the rows of a batch that are compared."""
    count = min(size, MOST_ROWS)
    return [number * size // count for number in range(count)]


def note(call: Call, request: Sequence[int], ids: Iterable[int], log_probs: Iterable[float] | None) -> None:
    """Keep a copy among the outer call's "turns", if it collects them. Agents append to the engine's own lists."""
    if call.outer and (turns := call.outer.notes.get("turns")) is not None:
        context = tuple(map(int, request[-_CONTEXT:]))
        turns.append(Turn(len(request), context, tuple(ids), tuple(log_probs) if log_probs else None))


def rows(prompts: Iterable[Sequence[int]], responses: Iterable[Sequence[int]], masks: Iterable[Any]) -> dict[str, Any]:
    """Return the ids and the loss mask of these rollouts, whose masks cover only the responses."""
    ids, loss_mask = [], []
    for prompt, response, mask in zip(prompts, responses, masks, strict=True):
        ids.append((*prompt, *response))
        loss_mask.append(((False,) * len(prompt) + tuple(map(bool, mask)) + (False,) * len(response))[: len(ids[-1])])
    return {"ids": tuple(ids), "loss_mask": tuple(loss_mask)}


def aligned(log_probs: Sequence[float] | None, response: Sequence[int]) -> tuple[float, ...] | None:
    """Return one for each token. The frameworks pad a list that is too short with 0."""
    return (*log_probs, *[0.0] * (len(response) - len(log_probs)))[: len(response)] if log_probs else None


def cannot_compare(call: Call, whose: type, client: str) -> None:
    reason = f"its rollouts do not come through {client}, so their tokens are not compared with what was sampled"
    call.run.coverage.cannot_watch(whose, reason, "generation", is_usual=True)
