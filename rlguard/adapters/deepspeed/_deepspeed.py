"""DeepSpeed's optimizer step, for the frameworks that run on it.

ZeRO adds up each group's norm over the ranks before it updates any, so that is a value that they share.
"""

import math
from collections.abc import Callable
from typing import Any

from rlguard.adapters.torch import _optimizers
from rlguard.adapters.torch._progress import Progress
from rlguard.patch.call import Call
from rlguard.patch.guard import RUN, HookBody
from rlguard.patch.targets import Target
from rlguard.rules.repairs import Edits, remove_item, set_item

_STAGE_2 = "deepspeed.runtime.zero.stage_1_and_2:DeepSpeedZeroOptimizer"
_STAGE_3 = "deepspeed.runtime.zero.stage3:DeepSpeedZeroOptimizer_Stage3"
_UPDATE = "_optimizer_step"


def _targets(*paths: str) -> Callable[[str], list[Target]]:
    return lambda framework: [Target(path, None, framework) for path in paths]


STEP = _targets("deepspeed.runtime.engine:DeepSpeedEngine._take_model_step")
NORMS = _targets(
    f"{_STAGE_2}.get_grad_norm_direct",
    f"{_STAGE_2}.complete_grad_norm_calculation_for_cpu_offload",
    f"{_STAGE_3}._get_norm_groups",
)
UPDATES = _targets(f"{_STAGE_2}.{_UPDATE}", f"{_STAGE_3}.{_UPDATE}")


def at_step(call: Call, progress: Progress, **fields: Any) -> HookBody:
    engine = call.instance
    # `torch_autocast` in float16 brings torch's scaler, which skips and rescales inside the update.
    scaler = vars(engine.optimizer).get("torch_autocast_gradscaler") or vars(engine).get("torch_autocast_z0_gradscaler")
    scaled = bool(engine.fp16_enabled() or scaler)
    before_update = fields | {"scaled": scaled, "users_code": lambda: _optimizers.users_code(engine.optimizer)}
    call.notes.update(progress=progress, norms=[], scaler=scaler, fields=before_update)
    progress.prepare()
    yield RUN
    if "outcome" in call.notes:
        norm, skipped = call.notes["outcome"]
        overflowed = bool(scaler) and not math.isfinite(norm or 0.0)
        progress.count(norm, skipped=skipped or overflowed, scaled=overflowed)
        return
    # After a skip, the engine's norm is that of the step before.
    norm = engine.get_global_grad_norm() if engine.was_step_applied() else math.nan
    skips = not engine.was_step_applied()
    yield from progress.after_update([] if norm is None else [norm], skips=skips, scaled=scaled, **fields)


def at_norms(call: Call) -> HookBody:
    yield RUN
    if call.outer and "norms" in call.outer.notes:
        norms, scale = call.result if isinstance(call.result, list) else [call.result], call.instance.loss_scale
        if scaler := call.outer.notes["scaler"]:
            scale *= scaler.get_scale()
        call.outer.notes["norms"] += norms if scale == 1 else [each / scale for each in norms]


def at_update(call: Call) -> HookBody:
    """It comes once for each group, and the first decides for all."""
    outer, zero = call.outer, vars(call.instance)
    if outer is None or "norms" not in outer.notes or "outcome" in outer.notes:
        return

    def skip() -> Edits:
        """The rest of the step copies the unchanged float32 weights back, and drops the gradient."""
        put_back = set_item(zero, _UPDATE, zero[_UPDATE]) if _UPDATE in zero else remove_item(zero, _UPDATE)
        return [
            *call.with_result(None),
            set_item(zero, _UPDATE, lambda *_, **__: None),
            *outer.with_follow_up(lambda _: [put_back]),
        ]

    notes = outer.notes
    notes["outcome"] = yield from notes["progress"].before_update(notes["norms"], skip, **notes["fields"])
