"""Says so when an OpenRLHF trainer runs and rlguard is not attached to it."""

from rlguard.frameworks import _callers
from rlguard.runtime import layers
from rlguard.runtime.call import Call
from rlguard.runtime.guard import Steps, Unwatched, guard, instance


@guard("openrlhf.utils.deepspeed.deepspeed:DeepspeedStrategy.optimizer_step", run_of=instance)
def first_step(call: Call) -> Steps:
    """Every trainer comes here, also a copy of one."""
    cls = type(_callers.nearest_self(call))
    seen = call.memory(call.instance).setdefault("trainers", set())
    if cls in seen:
        return
    seen.add(cls)
    if hasattr(cls, "save_logs_and_checkpoints") and not _has_guarded_fit(cls):
        yield Unwatched(cls, "it derives from none of OpenRLHF's trainers, so its number of steps is not checked")


def _has_guarded_fit(cls: type) -> bool:
    return any(layers.is_ours(layer) for each in cls.__mro__ for layer in layers.of(vars(each).get("fit")))
