"""Adds the counts to what verl hands to its loggers, and takes the RL trainers' curves from there."""

from rlguard.adapters import _metrics
from rlguard.patch.guard import Call, HookBody, guard
from rlguard.rules import curves

_KEYS = {
    curves.LENGTH: "response_length/mean",
    curves.AT_LIMIT: "response_length/clip_ratio",
    curves.ENTROPY: "actor/entropy",
    curves.LOSS: "actor/pg_loss",
    curves.GRADIENT: "actor/grad_norm",
    curves.RATE: "actor/lr",
}
_GIBIBYTES = ("actor/perf/max_memory_allocated_gb", "perf/max_memory_allocated_gb")


@guard("verl.utils.tracking:Tracking.log", reads=["data", "step"])
def log(call: Call) -> HookBody:
    _metrics.note_curves(call, "data", call["step"], _KEYS)
    if size := next((each for key in _GIBIBYTES if isinstance(each := call["data"].get(key), float)), None):
        call.run.past.add(call["step"], {curves.GPU_MEMORY: size * 2**30})
    yield _metrics.added_to(call, "data")
