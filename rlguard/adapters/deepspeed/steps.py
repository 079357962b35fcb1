"""Judges the steps of each DeepSpeed engine whose optimizer an adapter follows, and its accumulation.

ZeRO adds up each group's norm over the ranks before it updates any, so that is a value that they share.
"""

import math
from dataclasses import dataclass, field
from typing import Any

from rlguard.adapters import _callers
from rlguard.adapters.deepspeed import _zero
from rlguard.adapters.torch import _optimizers, _progress, _weights
from rlguard.events import Step, Weights
from rlguard.patch.guard import NOT_OURS, RUN, Call, HookBody, Target, guard, instance
from rlguard.rules.learning import lost_gradient
from rlguard.rules.repairs import Edits, remove_item, set_item

_STAGE_2 = "deepspeed.runtime.zero.stage_1_and_2:DeepSpeedZeroOptimizer"
_STAGE_3 = "deepspeed.runtime.zero.stage3:DeepSpeedZeroOptimizer_Stage3"
_UPDATE = "_optimizer_step"
_SINCE = "0.17"


@dataclass
class _EngineStep:
    progress: _progress.Progress
    scaler: Any
    """`torch_autocast` in float16 brings torch's scaler, which skips and rescales inside the update."""
    is_scaled: bool
    norms: list[Any] = field(default_factory=list)
    outcome: tuple[float | None, bool] | None = None
    """The norm, and whether rlguard has skipped the update. None unless ZeRO has come to an update."""


@guard("deepspeed.runtime.engine:DeepSpeedEngine._take_model_step", emits=[Step, Weights])
def engine_step(call: Call) -> HookBody:
    engine = call.instance
    if (progress := _progress.following(engine.optimizer)) is None:
        yield NOT_OURS
        return
    scaler = vars(engine.optimizer).get("torch_autocast_gradscaler") or vars(engine).get("torch_autocast_z0_gradscaler")
    step = call.notes["step"] = _EngineStep(progress, scaler, bool(engine.fp16_enabled() or scaler))
    progress.prepare()
    yield RUN
    if step.outcome:
        norm, skipped = step.outcome
        overflowed = bool(scaler) and not math.isfinite(norm or 0.0)
        progress.count(norm, skipped=skipped or overflowed, scaled=overflowed)
        return
    # After a skip, the engine's norm is that of the step before.
    norm = engine.get_global_grad_norm() if engine.was_step_applied() else math.nan
    progress.after_update([] if norm is None else [norm], skips=not engine.was_step_applied(), scaled=step.is_scaled)


@engine_step.also(
    Target(f"{_STAGE_2}.get_grad_norm_direct", _SINCE),
    Target(f"{_STAGE_2}.complete_grad_norm_calculation_for_cpu_offload", _SINCE),
    Target(f"{_STAGE_3}._get_norm_groups", _SINCE),
    inner=True,
)
def zero_norms(call: Call) -> HookBody:
    yield RUN
    assert call.outer
    step: _EngineStep = call.outer.notes["step"]
    norms, scale = call.result if isinstance(call.result, list) else [call.result], call.instance.loss_scale
    if step.scaler:
        scale *= step.scaler.get_scale()
    step.norms += norms if scale == 1 else [each / scale for each in norms]


@engine_step.also(*(Target(f"{each}.{_UPDATE}", _SINCE) for each in (_STAGE_2, _STAGE_3)), emits=[Step], inner=True)
def zero_update(call: Call) -> None:
    """ZeRO comes here once for each group, and the first decides for all."""
    outer, zero = call.outer, vars(call.instance)
    assert outer
    step: _EngineStep = outer.notes["step"]

    def skip() -> Edits:
        """The rest of the step copies the unchanged float32 weights back, and drops the gradient."""
        put_back = set_item(zero, _UPDATE, zero[_UPDATE]) if _UPDATE in zero else remove_item(zero, _UPDATE)
        return [
            *call.with_result(None),
            set_item(zero, _UPDATE, lambda *_, **__: None),
            *outer.with_follow_up(lambda _: [put_back]),
        ]

    def users_code() -> str:
        return _optimizers.users_code(_weights.layers(outer.instance.optimizer)[1:])

    if step.outcome is None:
        step.outcome = step.progress.before_update(step.norms, skip, scaled=step.is_scaled, users_code=users_code)


@guard(
    "deepspeed.runtime.engine:DeepSpeedEngine.backward",
    rules=[lost_gradient.RULE],
    run_of=instance,
)
def backward(call: Call) -> HookBody:
    if not _callers.derives_from(_callers.nearest_self(call), "accelerate"):
        yield NOT_OURS
    if pending := _zero.Pending(call.instance):
        yield RUN
        yield pending.check(_zero.EARLY_BOUNDARY, "use ZeRO-3")
