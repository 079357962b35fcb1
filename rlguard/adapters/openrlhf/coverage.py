"""Notes the parts of each run of OpenRLHF's, and says so if a trainer is none that rlguard is attached to."""

from rlguard.adapters import _callers
from rlguard.adapters.openrlhf import _loop
from rlguard.patch import wrappers
from rlguard.patch.guard import Call, guard, instance


@guard("openrlhf.utils.deepspeed.deepspeed:DeepspeedStrategy.optimizer_step", run_of=instance)
def first_step(call: Call) -> None:
    """Every trainer comes here, also a copy of one."""
    trainer = _callers.nearest_self(call)
    cls = type(trainer)
    if not call.run.once.is_new(cls):
        return
    if hasattr(trainer, "replay_buffer"):  # a worker of the RL loop
        call.begins(trainer, "steps")
    else:
        call.begins(trainer, "datasets", "batches", "steps")
    if hasattr(cls, "save_logs_and_checkpoints") and not _has_guarded_fit(cls):
        reason = "it derives from none of OpenRLHF's trainers, so its batches and its number of steps are not checked"
        call.run.coverage.cannot_watch(cls, reason, "batches")


@first_step.also(_loop.MAKE_BATCH)
def rollout_batch(call: Call) -> None:
    call.begins(call.instance, "datasets", "batches", "generation", "rewards", "steps")


def _has_guarded_fit(cls: type) -> bool:
    return any(wrappers.is_ours(layer) for each in cls.__mro__ for layer in wrappers.of(vars(each).get("fit")))
