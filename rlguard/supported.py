"""Each package that is guarded, and the module in which the runtime finds its guards."""

PACKAGES = {
    "trl": "rlguard.adapters.trl",
    "verl": "rlguard.adapters.verl",
    "openrlhf": "rlguard.adapters.openrlhf",
    "skyrl": "rlguard.adapters.skyrl",
    "skyrl_train": "rlguard.adapters.skyrl",
    "ray": "rlguard.adapters.ray.workers",
}

# Where `rlguard check -- COMMAND` ends a process, beside torch's own backward pass and optimizer step.
_SKYRL_TRAINERS = ("skyrl.train.trainer:RayPPOTrainer", "skyrl_train.trainer:RayPPOTrainer")
_OPENRLHF_STRATEGY = "openrlhf.utils.deepspeed.deepspeed:DeepspeedStrategy"
UPDATES = tuple(f"{trainer}.train_critic_and_policy" for trainer in _SKYRL_TRAINERS)
SAVES = (
    "transformers.trainer:Trainer.save_model",
    "transformers.trainer:Trainer._save_checkpoint",
    f"{_OPENRLHF_STRATEGY}.save_model",
    f"{_OPENRLHF_STRATEGY}.save_ckpt",
    *(f"{trainer}.{method}" for trainer in _SKYRL_TRAINERS for method in ("save_checkpoints", "save_models")),
)
SUBMITS = ("ray.dashboard.modules.job.sdk:JobSubmissionClient.__init__",)
"""A job that is handed to a cluster would train there for real."""

SEARCHES = ("optuna.", "hyperopt.", "ray.tune.", "transformers.hyperparameter_search")
"""The modules that run the trials of a hyperparameter search. An exception in one trial would end them all."""
