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

LIBRARIES = (*PACKAGES, "accelerate", "peft", "llamafactory", "axolotl", "unsloth", "skyrl_gym")
"""Their code is not the user's, also if it is installed from a checkout."""
WORKER_LOOPS = r"/ray/(_private|util/tracing)/"
"""The files that lie under every call in a worker, and say nothing about it."""
COLLECTIVES = r"/(torch/distributed|torch/nn/parallel|torch/autograd|deepspeed/comm)/"
"""The files in which a rank waits for the others. DDP and FSDP do so in the backward pass."""
LOST_PROCESSES = (
    r"^(Dist\w*Error|ChildFailedError|ActorDiedError|ActorUnavailableError|RayActorError|WorkerCrashedError):"
    r"|^RuntimeError: .*(/gloo/|NCCL (communicator|error|Error))"
)
"""The type and text of an exception that follows from the death or the absence of another process."""
