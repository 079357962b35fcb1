"""The gap between vLLM's log-probs and the actor's. OpenRLHF asks vLLM for them only to correct for it."""

from types import SimpleNamespace

from rlguard.adapters.openrlhf import _loop
from rlguard.adapters.openrlhf._flags import value
from rlguard.adapters.torch import _gap
from rlguard.events import EngineGap
from rlguard.patch.call import Call
from rlguard.patch.guard import guard, instance


@guard(
    f"{_loop.MAKER}.compute_advantages_and_returns",
    emits=[EngineGap],
    reads=["experiences"],
    run_of=instance,
)
def gap(call: Call) -> None:
    import torch

    parts, args = call["experiences"], call.instance.strategy.args
    sides = [(getattr(part, "rollout_log_probs", None), part.action_log_probs, part.action_mask) for part in parts]
    if not sides or any(engine is None or actor is None or engine.shape != actor.shape for engine, actor, _ in sides):
        return
    sampling = SimpleNamespace(top_p=value(args, "rollout.top_p"), temperature=value(args, "rollout.temperature"))
    call.emit(
        EngineGap(
            step=_loop.step(call),
            **_gap.of_differences(torch.cat([(engine - actor)[mask.bool()] for engine, actor, mask in sides])),
            plain_sampling=_gap.is_plain(sampling),
            lagging=bool(value(args, "train.async_enable")),
        )
    )
