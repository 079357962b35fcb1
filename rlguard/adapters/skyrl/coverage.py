"""Notes the parts of each run of SkyRL's, and says so if a trainer is none that rlguard is attached to."""

from rlguard.adapters import _callers
from rlguard.adapters.skyrl._layout import PACKAGES, both
from rlguard.patch.call import Call
from rlguard.patch.guard import guard, instance
from rlguard.patch.targets import Target


@guard(*both("generators.utils:prepare_generator_input"), run_of=_callers.nearest_self)
def training_begins(call: Call) -> None:
    """Every RL trainer calls this for each batch, also a copy of one."""
    trainer = _callers.nearest_self(call)
    if not hasattr(type(trainer), "compute_advantages_and_returns"):
        return
    call.begins(trainer, "datasets", "batches", "generation", "rewards", "steps")
    if not _callers.derives_from(trainer, *PACKAGES):
        reason = "it does not derive from SkyRL's RayPPOTrainer, so no reward is checked"
        call.run.coverage.cannot_watch(type(trainer), reason, "rewards")


@guard(Target("skyrl.train.sft_trainer:SFTTrainer.train", "0.2"), run_of=instance)
def supervised_trainer(call: Call) -> None:
    reason = "rlguard has no guards for SkyRL's supervised training"
    call.run.coverage.cannot_watch(type(call.instance), reason, "datasets", "batches")
