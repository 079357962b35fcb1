"""Says so when an OpenRLHF trainer runs and rlguard is not attached to it."""

from rlguard.adapters import _callers
from rlguard.patch import wrappers
from rlguard.patch.call import Call
from rlguard.patch.guard import HookBody, Unwatched, guard, instance


@guard("openrlhf.utils.deepspeed.deepspeed:DeepspeedStrategy.optimizer_step", run_of=instance)
def first_step(call: Call) -> HookBody:
    """Every trainer comes here, also a copy of one."""
    cls = type(_callers.nearest_self(call))
    seen = call.memory(call.instance).setdefault("trainers", set())
    if cls in seen:
        return
    seen.add(cls)
    if hasattr(cls, "save_logs_and_checkpoints") and not _has_guarded_fit(cls):
        yield Unwatched(cls, "it derives from none of OpenRLHF's trainers, so its number of steps is not checked")


def _has_guarded_fit(cls: type) -> bool:
    return any(wrappers.is_ours(layer) for each in cls.__mro__ for layer in wrappers.of(vars(each).get("fit")))
