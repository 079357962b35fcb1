"""Says so when a SkyRL trainer runs and rlguard is not attached to it."""

from rlguard.adapters import _callers
from rlguard.adapters.skyrl._layout import PACKAGES, both
from rlguard.patch.call import Call
from rlguard.patch.guard import HookBody, Unwatched, guard, instance
from rlguard.patch.targets import Target


@guard(*both("generators.utils:prepare_generator_input"), run_of=_callers.nearest_self)
def copied_trainer(call: Call) -> HookBody:
    """A copy of the trainer's source still calls this for each batch."""
    trainer = _callers.nearest_self(call)
    if hasattr(type(trainer), "compute_advantages_and_returns") and not _callers.derives_from(trainer, *PACKAGES):
        yield Unwatched(type(trainer), "it does not derive from SkyRL's RayPPOTrainer, so no reward is checked")


@guard(Target("skyrl.train.sft_trainer:SFTTrainer.train", None), run_of=instance)
def supervised_trainer(call: Call) -> HookBody:
    yield Unwatched(type(call.instance), "rlguard has no guards for SkyRL's supervised training")
