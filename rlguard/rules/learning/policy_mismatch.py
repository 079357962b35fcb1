import math
import time
from collections.abc import Iterator
from dataclasses import dataclass

from rlguard.events import EngineGap
from rlguard.rules.base import Chain, Fault, Rule, Symptom, Verified, counted

BROKEN_MEAN, BROKEN_ABSOLUTE = 0.5, 1.0
STALE_MEAN, STALE_ABSOLUTE = 0.05, 0.3
"""For small differences, a KL of 0.05 is a mean absolute gap of about 0.25."""
GROWTH = 10
PATIENCE = 5
IN_STEP = 2
"""For this many batches, an engine that may lag cannot be more than one update behind."""

RULE = Rule("policy-mismatch", "warn", "steps", "The inference engine does not hold the trainer's weights")


@dataclass
class History:
    batches: int = 0
    first: float = 0.0
    usual: tuple[float, float] | None = None
    """The mean and the absolute gap of the last batch that was sound."""
    sound_at: float = 0.0
    stale: int = 0
    failed: bool = False


@RULE.on(EngineGap, remembers=History, needs=["absolute_gap"])
def check(gap: EngineGap, history: History) -> Iterator[Fault | Verified]:
    if gap.absolute_gap is None or not math.isfinite(gap.absolute_gap):
        return
    history.batches += 1
    if gap.lagging and history.batches > IN_STEP:
        return
    if fault := _broken(gap, gap.absolute_gap, history) or _stale(gap, gap.absolute_gap, history):
        if not history.failed:
            yield Verified("")
        history.failed = True
        yield fault
    elif gap.plain_sampling and not history.failed and history.batches.bit_count() == 1:
        scope = f"{gap.trainer or 'the policy'}, in this job's first {counted(history.batches, 'check')}"
        yield Verified("the engine matched the trainer", scope)


def _broken(gap: EngineGap, absolute: float, history: History) -> Fault | None:
    mean = gap.log_prob_gap or 0.0
    usual = (0.0, 0.0) if gap.plain_sampling else history.usual or (mean, absolute)
    if mean - usual[0] <= BROKEN_MEAN and absolute - usual[1] <= BROKEN_ABSOLUTE:
        history.usual, history.sound_at = (mean, absolute), time.time()
        return None
    before = "from the first batch of this job on" if history.usual is None else f"up from {history.usual[1]:.2g}"
    return Fault(
        RULE,
        what="the inference engine and the trainer disagree about the sampled tokens",
        cause=f"their log-probs differ by {absolute:.2g} on average, {before}, so they do not run the same model",
        fix="check the weight sync, and the engine's load format and quantisation",
        details={"absolute_gap": absolute},
        on_every_rank=True,
        chain=Chain([Symptom.FLAT_REWARDS, Symptom.NO_GRADIENT], symptom=Symptom.ENGINE_GAP, since=history.sound_at),
    )


def _stale(gap: EngineGap, absolute: float, history: History) -> Fault | None:
    size, least = (absolute, STALE_ABSOLUTE) if gap.log_prob_gap is None else (gap.log_prob_gap, STALE_MEAN)
    if history.batches == 1:
        history.first = abs(size)
    history.stale = history.stale + 1 if size > max(least, GROWTH * history.first) else 0
    if history.stale < PATIENCE or not gap.plain_sampling:
        return None
    return Fault(
        RULE,
        what="the inference engine is drifting away from the trainer",
        cause=f"the gap between their log-probs has grown from {history.first:.2g} to {size:.2g}, as it does when "
        "updates do not reach the engine",
        fix="check the weight sync, and that an adapter is sent or merged",
        details={"absolute_gap": absolute},
        on_every_rank=True,
    )
