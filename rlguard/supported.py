"""Names each package that is guarded, and the module that declares its guards."""

FRAMEWORKS = {
    "trl": "rlguard.adapters.trl",
    "verl": "rlguard.adapters.verl",
    "openrlhf": "rlguard.adapters.openrlhf",
    "skyrl": "rlguard.adapters.skyrl",
    "skyrl_train": "rlguard.adapters.skyrl",
    "swift": "rlguard.adapters.swift",
}
LAYERS = {name: f"rlguard.adapters.{name}" for name in ("transformers", "deepspeed", "ray", "torch")}
"""The frameworks are built on these. A layer's guards work under any framework, and under none."""
PACKAGES = FRAMEWORKS | LAYERS
DISTRIBUTIONS = {"swift": "ms-swift"}
"""The names under which pip knows a package, where they differ."""

SEARCHES = ("optuna.", "hyperopt.", "ray.tune.", "transformers.hyperparameter_search")
"""The modules that run the trials of a hyperparameter search. An exception in one trial would end them all."""
