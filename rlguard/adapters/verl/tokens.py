"""Gives the Tokens of the first rollouts of verl's RL trainers, and a Setup with the size of the run."""

from collections.abc import Sized
from typing import Any

from rlguard.adapters import _callers
from rlguard.adapters.torch import _first_batches
from rlguard.adapters.torch._first_batches import MOST_ROWS, FirstBatches, unpadded
from rlguard.adapters.transformers import _vocabulary
from rlguard.adapters.verl import _queue, _trainer
from rlguard.events import Setup, Tokens
from rlguard.patch.guard import NOT_OURS, Call, HookBody, Target, guard, instance

_ACTOR = "config.actor_rollout_ref.actor"


@guard("verl.utils.tracking:Tracking.__init__", emits=[Setup], run_of=_callers.nearest_self)
def training_begins(call: Call) -> HookBody:
    trainer: Any = _callers.nearest_self(call)
    mini_batch = _trainer.setting(trainer, f"{_ACTOR}.ppo_mini_batch_size")
    dataset = getattr(trainer, "train_dataset", None)
    if not mini_batch or not isinstance(dataset, Sized):
        yield NOT_OURS
        return
    # An async trainer has no batch size.
    config, batch = trainer.config, _trainer.setting(trainer, "config.data.train_batch_size") or 0
    updates = -(-batch // mini_batch) * (_trainer.setting(trainer, f"{_ACTOR}.ppo_epochs") or 1)
    call.emit(
        Setup(
            tokenizer=getattr(trainer, "tokenizer", None),
            optimizer=lambda: _trainer.optimizer(_trainer.setting(trainer, f"{_ACTOR}.optim")),
            micro_batch_size=_trainer.setting(trainer, f"{_ACTOR}.ppo_micro_batch_size_per_gpu"),
            dataset_size=len(dataset),
            rows=call.run_of(dataset).census.count(len(dataset)),
            samples_per_row=config.actor_rollout_ref.rollout.n,
            batch_size=mini_batch * config.actor_rollout_ref.rollout.n,
            steps=(getattr(trainer, "total_training_steps", None) or 0) * updates or None,
        )
    )


@guard("verl.trainer.ppo.ray_trainer:compute_advantage", emits=[Tokens], reads=["data"], run_of=_trainer.of)
def first_batches(call: Call) -> None:
    trainer, batch = _trainer.of(call), call["data"].batch
    if trainer is None or FirstBatches.kept_in(call.memory(trainer)).done:
        return
    if batch is None or not all(name in batch for name in ("prompts", "responses", "attention_mask")):
        return
    width = batch["prompts"].shape[-1]
    prompt_tokens, response_tokens = batch["attention_mask"][:, :width], batch["attention_mask"][:, width:]
    masks = unpadded(batch["response_mask"], response_tokens) if "response_mask" in batch else None
    prompts, responses = unpadded(batch["prompts"], prompt_tokens), unpadded(batch["responses"], response_tokens)
    _announce(call, trainer, prompts, responses, masks)


@first_batches.also(
    Target("verl.trainer.ppo.v1.trainer_base:PPOTrainer._compute_advantage", "0.9"),
    emits=[Tokens],
    reads=["batch"],
    run_of=instance,
)
def first_queued_batches(call: Call) -> None:
    batch, first = call["batch"], FirstBatches.kept_in(call.memory(call.instance))
    if first.done:
        return
    keys = [key for key, tag in zip(batch.keys, batch.tags, strict=True) if not tag.get("is_padding")][:MOST_ROWS]
    prompts, responses, masks = (_queue.cells(batch, name, keys) for name in ("prompts", "responses", "response_mask"))
    if prompts and responses:
        _announce(call, call.instance, prompts, responses, masks)
    else:
        first.count(0)


def _announce(call: Call, trainer: Any, prompts: list[list[int]], responses: list[list[int]], masks: Any) -> None:
    event = Tokens(
        **_first_batches.joined(prompts, responses, masks),
        **_vocabulary.fields(getattr(trainer, "tokenizer", None)),
        teaches="rollouts",
        step=getattr(trainer, "global_steps", None),
        last=FirstBatches.kept_in(call.memory(trainer)).count(len(prompts)),
    )
    call.emit(event)
