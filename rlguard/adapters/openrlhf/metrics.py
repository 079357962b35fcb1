"""Adds the counts to what OpenRLHF's trainers hand to W&B and TensorBoard, and takes the actor's curves from there."""

from rlguard.adapters import _metrics
from rlguard.adapters.openrlhf import _offline
from rlguard.patch.guard import Call, HookBody, Target, guard
from rlguard.rules import curves

_LOG = "save_logs_and_checkpoints"
_OF_THE_ACTOR = {
    curves.ENTROPY: "entropy_loss",
    curves.LOSS: "policy_loss",
    curves.GRADIENT: "actor_grad_norm",
    curves.RATE: "actor_lr",
}


@guard(
    *_offline.trainers(_LOG),
    Target(f"openrlhf.trainer.ppo_trainer:PPOTrainer.{_LOG}", "0.8.11", remote=True),
    Target(f"openrlhf.trainer.ppo_trainer_async:TrainingActor.{_LOG}", "0.8.11", remote=True),
    reads=["logs_dict", "global_step"],
)
def log(call: Call) -> HookBody:
    if call.target.remote:
        _metrics.note_curves(call, "logs_dict", call["global_step"], _OF_THE_ACTOR)
    yield _metrics.added_to(call, "logs_dict")
