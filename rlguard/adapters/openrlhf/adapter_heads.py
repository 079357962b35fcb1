"""The Setup of a reward model, as OpenRLHF loads it to train it or to score with it."""

import dataclasses

from rlguard.adapters.openrlhf._flags import flag
from rlguard.adapters.torch import _models
from rlguard.adapters.transformers import _heads
from rlguard.events import Setup
from rlguard.patch.call import Call
from rlguard.patch.guard import RUN, HookBody, guard


@guard(
    "openrlhf.models.model:get_llm_for_sequence_regression",
    emits=[Setup],
    reads=["model_type", "init_value_head"],
)
def reward_model(call: Call) -> HookBody:
    if call["model_type"] != "reward":
        return
    yield RUN
    model, fresh = call.result, bool(call["init_value_head"])
    if not (head := _heads.describe(call, model, in_training=fresh, just_loaded=True)):
        return
    stock = any((each.f_globals.get("__package__") or "").startswith("openrlhf") for each in call.callers())
    # A script of the user's may go on to train or to load a head that the checkpoint lacks.
    new = fresh or (head.new and (stock or bool(head.unused)))
    names = {"head_name": flag("ds.value_head_prefix"), "train_head": f"drop {flag('ds.lora.rank')}"}
    heads = [dataclasses.replace(head, new=new)]
    call.emit(
        Setup(reward_models=[model], reward_heads=heads, has_adapter=lambda: _models.has_adapter(model), names=names)
    )


@reward_model.also(*_heads.loaders("openrlhf"), reads=["model"], inner=True)
def model_is_loaded(call: Call) -> HookBody:
    yield RUN
    _heads.note_loading(call)
