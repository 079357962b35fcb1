"""Gives the Trajectories of any of SkyRL's generators. They are judged as the trainer takes them, after all edits."""

from typing import Any

from rlguard.adapters import _episodes
from rlguard.adapters.skyrl import _prompts
from rlguard.adapters.skyrl._layout import both
from rlguard.events import Trajectories, Turn
from rlguard.patch import registry
from rlguard.patch.guard import RUN, Call, HookBody, Target, guard, instance

_CLIENTS = {
    "skyrl": Target("skyrl.backends.skyrl_train.inference_servers.base:InferenceEngineInterface.generate", "0.3"),
    "skyrl_train": Target("skyrl_train.inference_engines.base:InferenceEngineInterface.generate", "0.3"),
}
_MOST_WAITING = 64
"""Groups. A filter may discard one, which then never comes to the trainer."""
_NAMES = {"maker": "the generator", "loss_mask": "loss_masks"}


@guard(*both("generators.base:GeneratorInterface.generate"), subclasses=True)
def generation(call: Call) -> HookBody:
    generator, batch = call.instance, call.arguments[1]
    is_training = getattr(batch.get("batch_metadata"), "training_phase", "train") == "train"
    uids = list(dict.fromkeys(str(each.instance_id) for each in batch.get("trajectory_ids") or ()))
    if not is_training or not _episodes.is_due(call.memory(generator), len(batch["prompts"])):
        return
    # The clients have moved between releases, and users bring their own.
    if (client := vars(generator).get("inference_engine_client")) is not None:
        registry.attach_to(type(client), call.target.package, _CLIENTS[call.target.package])
    turns = call.notes["turns"] = []
    yield RUN
    if not turns and any(map(any, call.result["loss_masks"])):
        _episodes.cannot_compare(call, type(generator), "SkyRL's inference_engine_client.generate")
    waiting = _waiting(call)
    waiting.update({uids[at]: turns for at in _episodes.spread(len(uids))} if turns else {})
    for uid in list(waiting)[:-_MOST_WAITING]:
        del waiting[uid]


@generation.also(*_CLIENTS.values(), inner=True)
def request(call: Call) -> HookBody:
    if not call.outer or "turns" not in call.outer.notes:
        return
    yield RUN
    requests, answers = call.arguments[1].get("prompt_token_ids") or (), call.result["response_ids"]
    log_probs = call.result.get("response_logprobs") or [None] * len(answers)
    for each in zip(requests, answers, log_probs, strict=False):
        _episodes.note(call, *each)


@generation.also(*both("generators.utils:prepare_generator_input"))
def prompts_are_drawn(call: Call) -> HookBody:
    """A prompt that comes again must not be compared with its earlier answers."""
    yield RUN
    for uid in call.result[1]:
        _waiting(call).pop(str(uid), None)


@generation.also(
    *both("trainer:RayPPOTrainer.convert_to_training_input"),
    emits=[Trajectories],
    reads=["generator_output", "uids"],
    run_of=instance,
)
def batch_is_taken(call: Call) -> None:
    trainer, output, waiting = call.instance, call["generator_output"], _waiting(call)
    uids = list(map(str, call["uids"]))
    known = [row for row, uid in enumerate(uids) if uid in waiting]
    rows = [known[at] for at in _episodes.spread(len(known))]
    pools = {id(turns): turns for uid in set(uids) if (turns := waiting.pop(uid, None))}
    if not rows:
        return
    prompts, responses, masks = (
        [output[name][row] for row in rows] for name in ("prompt_token_ids", "response_ids", "loss_masks")
    )
    log_probs = output.get("rollout_logprobs") or [None] * len(uids)
    event = Trajectories(
        **_episodes.rows(prompts, responses, masks),
        log_probs=[_episodes.aligned(log_probs[row], output["response_ids"][row]) for row in rows],
        turns=[turn for turns in pools.values() for turn in turns],
        tokenizer=trainer.tokenizer,
        step=trainer.global_step,
        source_rows=lambda: _prompts.source_rows(trainer.train_dataset, [uids[row] for row in rows]),
        names=_names(trainer.generator),
    )
    call.emit(event)


def _waiting(call: Call) -> dict[str, list[Turn]]:
    """Return the turns of the groups that have been generated and not yet trained on, by their uids."""
    waiting: dict[str, list[Turn]] = call.memory(None).setdefault("waiting", {})
    return waiting


def _names(generator: Any) -> dict[str, str]:
    if getattr(generator, "custom_chat_template", None):
        return _NAMES | {
            "keep_ids": "leave generator.chat_template unset, or set generator.step_wise_trajectories=true"
        }
    return _NAMES
