"""The models' Setup and the Weights, in SkyRL's FSDP workers."""

from rlguard.adapters.skyrl._layout import backend
from rlguard.adapters.torch import _models
from rlguard.adapters.torch._progress import Progress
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
    memory, optimizer = call.memory(call.instance), call["optimizer"]
    if "progress" not in memory or memory["progress"].optimizer() is not optimizer:
        role = "critic" if call["name"] == "critic" else "policy"
        memory["progress"] = Progress(
            call.run, call.place, optimizer, call["model"], role=role, from_rewards=role == "policy"
        )
        call.emit(Setup(**_models.fields(call["model"], optimizer)))
    memory["progress"].prepare()
    yield RUN
    # The trainer's process gives the Step.
    memory["progress"].after_update([] if call.result is None else [call.result], skips=True, silent=True)


@optimizer_step.also(
    *backend(f"{_STRATEGY}.save_checkpoint"), *backend(f"{_STRATEGY}.save_hf_model"), emits=[Weights], run_of=instance
)
def saving(call: Call) -> None:
    if progress := call.memory(call.instance).get("progress"):
        progress.look("save")
