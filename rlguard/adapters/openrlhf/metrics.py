"""Adds the counts to what OpenRLHF's trainers hand to W&B and TensorBoard."""

from rlguard.adapters import _metrics
from rlguard.adapters.openrlhf import _offline
from rlguard.patch.guard import Call, HookBody, Target, guard

_LOG = "save_logs_and_checkpoints"


@guard(
    *_offline.trainers(_LOG),
    Target(f"openrlhf.trainer.ppo_trainer:PPOTrainer.{_LOG}", "0.8.11", remote=True),
    Target(f"openrlhf.trainer.ppo_trainer_async:TrainingActor.{_LOG}", "0.8.11", remote=True),
    reads=["logs_dict"],
)
def log(call: Call) -> HookBody:
    yield _metrics.added_to(call, "logs_dict")
