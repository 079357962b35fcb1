"""Describes the models of a run, and starts to follow the one that is trained."""

from typing import Any

from rlguard.adapters.torch import _weights
from rlguard.adapters.torch._progress import Progress
from rlguard.events import Setup
from rlguard.patch import releases
from rlguard.patch.call import Call


def follow(call: Call, optimizer: Any, model: Any, role: str, reference: Any = None, **more: Any) -> Progress:
    """Return what follows this optimizer. The first call starts that, and emits a Setup with `more` fields."""
    memory = call.memory(optimizer)
    if "progress" not in memory:
        place = f"{releases.label(call.target.package)}, {call.run.name or type(call.instance).__name__}"
        memory["progress"] = Progress(call.run, place, optimizer, model, role=role, from_rewards=role == "policy")
        if hasattr(model, "named_parameters"):  # Megatron has a list of pieces
            call.emit(Setup(**fields(model, optimizer, reference), **more))
    progress: Progress = memory["progress"]
    return progress


def fields(model: Any, optimizer: Any, reference: Any = None) -> dict[str, Any]:
    """Return the fields of a Setup."""
    trainable = {name: each for name, each in model.named_parameters() if each.requires_grad}
    return {
        "model": model,
        "reference_model": reference,
        "optimizer": lambda: settings_of(optimizer),
        # FSDP and prompt tuning may keep a trained tensor where the model does not list it.
        "trainable": len(trainable) or sum(each.requires_grad for each in _weights.held_by(optimizer)),
        "has_adapter": lambda: has_adapter(model),
        "shared_with_reference": lambda: _shared(trainable, reference),
    }


def has_adapter(model: Any) -> bool:
    return any(vars(each).get("peft_config") for each in model.modules())


def settings_of(optimizer: Any) -> dict[str, Any] | None:
    basic = _weights.basic(optimizer)
    groups = getattr(basic, "param_groups", None)
    if not groups:
        return None
    own = {key: value for key, value in groups[0].items() if key != "params"}
    # A warm-up has already set the rate to its first value.
    return {"name": type(basic).__name__, **own, "lr": own.get("initial_lr", own.get("lr"))}


def _shared(trainable: dict[str, Any], reference: Any) -> list[str]:
    held = {_place(each) for each in reference.parameters()} if hasattr(reference, "parameters") else set()
    return [name for name, each in trainable.items() if _place(each) in held] if held else []


def _place(parameter: Any) -> object:
    """Two parameters may be made on one tensor."""
    part = _weights.readable(parameter)
    return (part.device, part.data_ptr()) if part is not None and part.numel() else id(parameter)
