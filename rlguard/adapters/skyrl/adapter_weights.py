"""The models' Setup and the Weights, in SkyRL's FSDP workers."""

from rlguard.adapters.skyrl._layout import backend
from rlguard.adapters.torch import _models
from rlguard.events import Setup, Weights
from rlguard.patch.call import Call
from rlguard.patch.guard import RUN, HookBody, guard, instance

_STRATEGY = "distributed.fsdp_strategy:FSDPStrategy"


@guard(
    *backend(f"{_STRATEGY}.optimizer_step"),
    emits=[Setup, Weights],
    reads=["optimizer", "model", "name"],
    run_of=instance,
)
def optimizer_step(call: Call) -> HookBody:
    role = "critic" if call["name"] == "critic" else "policy"
    progress = call.memory(call.instance)["progress"] = _models.follow(call, call["optimizer"], call["model"], role)
    progress.prepare()
    yield RUN
    # The trainer's process gives the Step.
    progress.after_update([] if call.result is None else [call.result], skips=True, silent=True)


@optimizer_step.also(
    *backend(f"{_STRATEGY}.save_checkpoint"), *backend(f"{_STRATEGY}.save_hf_model"), emits=[Weights], run_of=instance
)
def saving(call: Call) -> None:
    if progress := call.memory(call.instance).get("progress"):
        progress.look("save")
