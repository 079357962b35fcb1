"""The counts, in what OpenRLHF's trainers hand to W&B and TensorBoard."""

from rlguard.frameworks import _metrics
from rlguard.frameworks.openrlhf import _offline
from rlguard.runtime.call import Call
from rlguard.runtime.guard import Steps, guard
from rlguard.runtime.targets import Target

_LOG = "save_logs_and_checkpoints"


@guard(
    *_offline.trainers(_LOG),
    Target(f"openrlhf.trainer.ppo_trainer:PPOTrainer.{_LOG}", "0.8.11", remote=True),
    Target(f"openrlhf.trainer.ppo_trainer_async:TrainingActor.{_LOG}", "0.8.11", remote=True),
    reads=["logs_dict"],
)
def log(call: Call) -> Steps:
    yield _metrics.added_to(call, "logs_dict")
