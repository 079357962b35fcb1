"""Tells where a run of verl's is. Its RL trainers name their phases for their own timers."""

import os
from typing import Any

from rlguard.adapters import _callers, _phases
from rlguard.adapters.transformers import _embeddings
from rlguard.adapters.verl import _queue, _rollouts, _sft, _trainer
from rlguard.events import Saved
from rlguard.patch import registry
from rlguard.patch.guard import Call, Target, guard, instance
from rlguard.rules.phases import (
    EVALUATING,
    GENERATING,
    LOADING,
    LOG_PROBS,
    SAVING,
    SCORING,
    STARTING,
    SYNCING,
    TRAINING,
    UPDATING,
)

_ENGINE = "verl.workers.engine.base:BaseEngine"
_OLDER_ACTOR = "verl.workers.actor.dp_actor:DataParallelPPOActor"
_SFT_LOOP = Target("verl.trainer.sft_trainer:SFTTrainer.fit", "0.6")
_WORKER = "training worker"
_TIMERS = {
    **dict.fromkeys(("step", "gen", "gen_max", "generate_async", "wait_for_enough_samples"), GENERATING),
    **dict.fromkeys(("old_log_prob", "ref", "values"), LOG_PROBS),
    **dict.fromkeys(("adv", "update_critic", "update_actor"), UPDATING),
    **dict.fromkeys(("update_weights", "sync_rollout_weights"), SYNCING),
    "reward": SCORING,
    "save_checkpoint": SAVING,
    "testing": EVALUATING,
}


def _trainers(older: str, newer: str | None = None) -> tuple[Target, Target]:
    return (
        Target(f"verl.trainer.ppo.ray_trainer:RayPPOTrainer.{older}"),
        Target(f"verl.trainer.ppo.v1.trainer_base:PPOTrainer.{newer or older}", "0.9"),
    )


@guard(*_trainers("fit"), _SFT_LOOP, subclasses=True, run_of=instance, **_phases.LEADS)
def fit(call: Call) -> None:
    trainer, notes = call.instance, call.notes
    notes["batches"] = [getattr(trainer, "resume_global_step", 0)]
    is_sft, steps = _sft.is_trainer(trainer), getattr(trainer, "total_training_steps", None)
    _phases.lead(call, call.run, call.place, _names(trainer.config, is_sft), steps=steps)
    saves = ("checkpoint", "actor_rollout_ref.actor.checkpoint")
    if any(_trainer.setting(trainer.config, f"{each}.async_save") for each in saves) or not _has_saves_in_sight(
        trainer
    ):
        call.run.position.checkpoint = None


@guard(Target("torch.utils.data.distributed:DistributedSampler.__init__", framework="verl"))
def supervised_trainer_is_built(call: Call) -> None:
    """Its class is defined in the script that is run, so no import shows it."""
    if _sft.is_trainer(trainer := _callers.nearest_self(call)) and hasattr(trainer, "fit"):
        registry.attach_to(type(trainer), "verl", _SFT_LOOP)


@fit.also(*_trainers("init_workers", "init"), subclasses=True, run_of=instance)
def workers_start(call: Call) -> None:
    """It waits for the placement groups without a limit."""
    _phases.visit_at_any_time(call, call.run, call.place, STARTING)


@fit.also(Target("verl.utils.profiler.performance:_timer", "0.5"), reads=["name"], inner=True)
def timer(call: Call) -> None:
    if (position := _phases.position_above(call)) and (phase := _TIMERS.get(call["name"])):
        step = getattr(call.notes["trainer"], "global_steps", None)
        position.enter(phase, step if type(step) is int else None)


@fit.also(*_trainers("_validate"), inner=True, subclasses=True)
def validation(call: Call) -> None:
    _phases.visit(call, _phases.position_above(call), EVALUATING)


@fit.also(*_trainers("_save_checkpoint"), inner=True, subclasses=True)
def checkpoint(call: Call) -> None:
    settings = call.instance.config.trainer
    rotates = bool(settings.get("max_actor_ckpt_to_keep") or settings.get("remove_previous_ckpt_in_save"))
    _save(call, settings.default_local_dir, call.instance.global_steps, rotates, "actor")


@fit.also(
    Target("verl.utils.checkpoint.checkpoint_handler:CheckpointHandler.save_checkpoint", "0.6"),
    reads=["step"],
    inner=True,
)
def supervised_checkpoint(call: Call) -> None:
    _save(call, call.instance.default_local_dir, call["step"])


@fit.also(_embeddings.loader("verl"), inner=True)
def batch_is_loaded(call: Call) -> None:
    """The supervised trainers have no timers, and keep their step in a local variable."""
    if not (position := _phases.position_above(call)) or not call.outer:
        return
    trainer, dataset = call.notes["trainer"], getattr(call.instance, "_dataset", None)
    is_for_training = dataset is getattr(getattr(trainer, "train_dataloader", None), "dataset", None)
    if not is_for_training:
        is_validating = _sft.is_trainer(trainer) and dataset is getattr(trainer, "val_dataset", None)
        position.enter(EVALUATING) if is_validating else position.move()
    elif _sft.is_trainer(trainer) and (batches := call.outer.notes.get("batches")):
        position.enter(LOADING, batches[0] + 1)

        def has_loaded(error: BaseException | None) -> None:
            if error is None:
                batches[0] += 1
                position.enter(UPDATING)

        call.afterwards(has_loaded)
    else:
        step = getattr(trainer, "global_steps", None)
        if step and step != position.step:
            position.enter(TRAINING, step)
        _phases.visit(call, position, LOADING)


@fit.also(_queue.RUN_SAMPLE, reads=["trajectory"])
def rollout(call: Call) -> None:
    row = None if call["trajectory"]["validate"] else _rollouts.index_in(call.keyword("extra_info"))
    _phases.rollouts(call, "agent worker", 1, lambda: [row])


@fit.also(Target("verl.experimental.reward_loop.reward_loop:RewardLoopWorker.compute_score", "0.7.1"))
def reward(call: Call) -> None:
    """The agent worker has counted that rollout."""
    _phases.rollouts(call, "reward worker", 0, tuple)


@fit.also(Target(f"{_ENGINE}.forward_backward_batch", "0.6"), reads=["forward_only"], subclasses=True)
def engine_batch(call: Call) -> None:
    _phases.work(call, _WORKER, LOG_PROBS if call["forward_only"] else UPDATING)


@fit.also(
    Target("verl.workers.engine.fsdp.transformer_impl:FSDPEngineWithLMHead.forward_step", "0.6"),
    reads=["micro_batch", "forward_only"],
)
def micro_batch(call: Call) -> None:
    batch = call["micro_batch"]
    tokens = _phases.tokens_in(batch.get("input_ids", None)) if hasattr(batch, "get") else None
    _phases.work(call, _WORKER, LOG_PROBS if call["forward_only"] else UPDATING, tokens)


@fit.also(*(Target(f"{_OLDER_ACTOR}.{name}", through="0.7.1") for name in ("update_policy", "compute_log_prob")))
def older_batch(call: Call) -> None:
    _phases.work(call, _WORKER, UPDATING if call.target.function_name == "update_policy" else LOG_PROBS)


@fit.also(
    Target(f"{_ENGINE}.optimizer_step", "0.6"),
    Target(f"{_OLDER_ACTOR}._optimizer_step", through="0.7.1"),
    subclasses=True,
)
def optimizer_step(call: Call) -> None:
    _phases.worker_steps(call, _WORKER)


def _save(call: Call, folder: str, step: int, rotates: bool = False, *parts: str) -> None:
    if position := _phases.position_above(call):
        path = os.path.abspath(os.path.join(folder, f"global_step_{step}"))
        saved = Saved(step, path, rotates, [os.path.join(path, part) for part in parts])
        _phases.visit(call, position, SAVING, lambda: _phases.has_saved(call, saved))


def _has_saves_in_sight(trainer: Any) -> bool:
    return hasattr(trainer, "ckpt_handler") or not _sft.is_trainer(trainer)


def _names(config: Any, is_sft: bool) -> dict[str, str]:
    def size(section: str, switch: str, tokens: str, rows: str) -> str:
        return f"{section}.{tokens if _trainer.setting(config, f'{section}.{switch}') else rows}"

    if is_sft:
        batch = size("data", "use_dynamic_bsz", "max_token_len_per_gpu", "micro_batch_size_per_gpu")
        return dict.fromkeys((UPDATING, EVALUATING), f"{batch} or data.max_length")
    actor, rollout = "actor_rollout_ref.actor", "actor_rollout_ref.rollout"
    engine = f"{rollout}.gpu_memory_utilization"
    scorer = ("log_prob_use_dynamic_bsz", "log_prob_max_token_len_per_gpu", "log_prob_micro_batch_size_per_gpu")
    return {
        **dict.fromkeys((GENERATING, EVALUATING, SYNCING), engine),
        LOADING: "data.dataloader_num_workers",
        LOG_PROBS: f"{size(rollout, *scorer)} or {size('actor_rollout_ref.ref', *scorer)}",
        UPDATING: size(actor, "use_dynamic_bsz", "ppo_max_token_len_per_gpu", "ppo_micro_batch_size_per_gpu"),
    }
