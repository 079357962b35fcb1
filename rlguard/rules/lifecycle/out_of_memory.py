import itertools
from collections.abc import Iterator, Sequence

from rlguard.events import OutOfMemory
from rlguard.rules import phases
from rlguard.rules.base import Fault, Rule

RULE = Rule("out-of-memory", "warn", "steps", "An allocation has failed, on a GPU or the host")
_FEWEST_READINGS = 4
_TIMES_THE_NOISE = 8
"""Among many readings the last few often rise by chance, so the growth must far exceed a common fall."""
_RISES, _GROWTH = 0.8, 0.05
"""Memory has been growing if this share of the readings rose, and they added this share of the last one.

An allocator that makes room for one larger batch gives a single rise.
"""


@RULE.on(OutOfMemory, needs=["device", "phase"])
def check(failure: OutOfMemory) -> Iterator[Fault]:
    growth, setting = _growth(failure.in_use), failure.names.get(failure.phase, "")
    is_larger = bool(failure.tokens and failure.tokens > (failure.fitted or 0))
    fixes = []
    if growth:
        fixes.append("look for what is kept from step to step, such as tensors in a list")
    if setting and (is_larger or not growth):
        fixes.append(f"lower {setting}, which {'bound' if ' or ' in setting else 'bounds'} this phase")
    if not growth and not is_larger:
        fixes.append(f"look at what that line allocates, and at what else uses the {failure.device}")
    yield Fault(
        RULE,
        what=f"the {failure.device} ran out of memory"
        + (", and the trainer starts again with a smaller batch" if failure.is_retried else ""),
        where="; ".join(filter(None, [phases.moment(failure.number, failure.steps, failure.phase), failure.process])),
        cause="; ".join(filter(None, [_batch(failure), _history(failure.in_use, growth), _line(failure.place)])),
        fix="; or ".join(fixes) or "make the batch smaller",
        details={
            "step": failure.number,
            "phase": failure.phase,
            "tokens": failure.tokens,
            "fitted": failure.fitted,
            "growing": bool(growth),
        },
        variant=f"{failure.device} {failure.phase}",
        routine=failure.is_retried,
    )


def _growth(readings: Sequence[Sequence[int]]) -> Sequence[Sequence[int]]:
    """Return the longest stretch up to now over which it has grown."""
    falls = sorted(max(before - after, 0) for (_, before), (_, after) in itertools.pairwise(readings))
    for start in range(len(readings) - _FEWEST_READINGS + 1):
        sizes = [size for _, size in readings[start:]]
        # Each rise must be a fair part of the whole, or one jump and some noise would pass.
        least = (sizes[-1] - sizes[0]) / (readings[-1][0] - readings[start][0]) / 4
        pairs = list(itertools.pairwise(readings[start:]))
        rises = sum(after - before >= least * (later - earlier) for (earlier, before), (later, after) in pairs)
        enough = max(_GROWTH * sizes[-1], _TIMES_THE_NOISE * falls[3 * len(falls) // 4 - 1])
        if sizes[-1] - sizes[0] >= enough and rises >= _RISES * len(pairs):
            return readings[start:]
    return ()


def _batch(failure: OutOfMemory) -> str:
    if not failure.tokens:
        return ""
    fitted = f"the largest that fitted had {failure.fitted:,}" if failure.fitted else "none has fitted yet"
    return f"this batch has {failure.tokens:,} tokens, and {fitted}"


def _history(readings: Sequence[Sequence[int]], growth: Sequence[Sequence[int]]) -> str:
    if growth:
        (first, before), (last, after) = growth[0], growth[-1]
        sizes = f"from {phases.size(before)} to {phases.size(after)}"
        return f"memory had been growing step by step, {sizes} in {last - first} steps"
    if len(readings) < _FEWEST_READINGS:
        return "too few steps have run to tell whether memory was growing"
    return f"memory had not been growing step by step, and was at {phases.size(readings[-1][1])} between steps"


def _line(place: str) -> str:
    return f"it failed under {place}" if place else ""
