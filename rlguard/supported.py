"""Names each package that is guarded, and the module that declares its guards."""

FRAMEWORKS = {
    "trl": "rlguard.adapters.trl",
    "verl": "rlguard.adapters.verl",
    "openrlhf": "rlguard.adapters.openrlhf",
    "skyrl": "rlguard.adapters.skyrl",
    "skyrl_train": "rlguard.adapters.skyrl",
}
LAYERS = {name: f"rlguard.adapters.{name}" for name in ("transformers", "deepspeed", "ray", "torch")}
"""The frameworks are built on these. A layer's guards work under any framework, and under none."""
PACKAGES = FRAMEWORKS | LAYERS

SEARCHES = ("optuna.", "hyperopt.", "ray.tune.", "transformers.hyperparameter_search")
"""The modules that run the trials of a hyperparameter search. An exception in one trial would end them all."""
