"""Checks what dynamic filtering discards, which no other guard gets to see."""

import math
from typing import Any

from rlguard.adapters import _callers
from rlguard.adapters.openrlhf import _loop
from rlguard.adapters.openrlhf._flags import flag, value
from rlguard.events import EarlyRollouts
from rlguard.patch.guard import RUN, Call, HookBody, Target, guard, instance
from rlguard.rules.base import Fault
from rlguard.rules.rewards import no_signal

_KEPT = "accepted_experiences"


@guard(
    Target(f"{_loop.GENERATOR}:SamplesGenerator._generate_vllm", "0.9.9"),
    rules=[no_signal.RULE],
    emits=[EarlyRollouts],
    reads=["dynamic_filtering"],
    local_names=[_KEPT],
    run_of=instance,
)
def sampling(call: Call) -> HookBody:
    if not call["dynamic_filtering"]:
        return
    call.notes.update(scores=[], lengths=[])
    yield RUN
    generator, groups = call.instance, _groups(call)
    if not call.result[0] and len(generator.prompts_dataloader) <= len(groups) < _patience(call):
        yield _keeps_nothing(call, groups)
    samples = value(generator.args, "rollout.n_samples_per_prompt")
    scores = call.notes["scores"]
    rows = [row for row in range(len(groups) * samples) if not math.isfinite(sum(groups[row // samples]))]
    if rows:
        call.emit(
            EarlyRollouts(
                training=False,
                rewards=[scores[row] for row in rows],
                groups=[row // samples for row in rows],
                lengths=[call.notes["lengths"][row] for row in rows],
                names={"reward_code": _loop.reward_source(generator.args)},
            )
        )


@sampling.also(_loop.READ_RESPONSE, inner=True)
def each_score(call: Call) -> HookBody:
    yield RUN
    if call.outer and "scores" in call.outer.notes:
        scores = call.result.scores
        call.outer.notes["scores"].append(float(scores) if scores is not None and scores.numel() == 1 else 0.0)
        call.outer.notes["lengths"].append(int(call.result.action_mask.sum()))


@sampling.also(Target(f"{_loop.GENERATOR}:_collect_prompt_batch", "0.9.9"), inner=True)
def replacement(call: Call) -> HookBody:
    """A large dataset takes hours to run out, so this does not wait for that."""
    outer, frame = call.outer, _callers.nearest(call)
    if outer and frame and "scores" in outer.notes:
        samples = value(outer.instance.args, "rollout.n_samples_per_prompt")
        if len(outer.notes["scores"]) == _patience(outer) * samples and not frame.f_locals.get(_KEPT, True):
            yield _keeps_nothing(outer, _groups(outer))


def _patience(call: Call) -> int:
    return no_signal.PATIENCE * int(value(call.instance.args, "rollout.batch_size"))


def _groups(call: Call) -> list[list[float]]:
    scores, samples = call.notes["scores"], value(call.instance.args, "rollout.n_samples_per_prompt")
    return [scores[start : start + samples] for start in range(0, len(scores) - samples + 1, samples)]


def _keeps_nothing(call: Call, groups: list[list[float]]) -> Fault | None:
    args: Any = call.instance.args
    means = [mean for scores in groups if math.isfinite(mean := sum(scores) / len(scores))]
    if not means:
        return None
    window, (low, high) = flag("algo.dynamic_filtering_range"), value(args, "algo.dynamic_filtering_range")
    seen = f"{min(means):g}" if min(means) == max(means) else f"from {min(means):.3g} to {max(means):.3g}"
    outside = min(means) < low or max(means) > high
    return no_signal.filter_keeps_nothing(
        len(groups),
        flag("algo.dynamic_filtering_enable"),
        cause=f"their mean scores were {seen}, and {window} keeps only those between {low:g} and {high:g}",
        fix=f"set {window} to the scores' range"
        if outside
        else "check the reward function, and the prompts' difficulty",
    )
