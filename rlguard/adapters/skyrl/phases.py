"""Tells where a run of SkyRL's is. Its trainers name their phases for their own timers."""

import os
from typing import Any

from rlguard.adapters import _phases
from rlguard.adapters.skyrl import _prompts
from rlguard.adapters.skyrl._layout import AGENT_LOOP, backend, both
from rlguard.adapters.torch import _files
from rlguard.adapters.transformers import _embeddings
from rlguard.events import Saved
from rlguard.patch.guard import Call, Target, guard, instance
from rlguard.rules.phases import EVALUATING, GENERATING, LOADING, LOG_PROBS, SAVING, SCORING, SYNCING, UPDATING

_TRAINER = "trainer:RayPPOTrainer"
_SUPERVISED = "skyrl.train.sft_trainer:SFTTrainer"
_TIMERS = {
    **dict.fromkeys(("generate", "wait_for_generation_buffer"), GENERATING),
    **dict.fromkeys(("compute_advantages_and_returns", "train_critic_and_policy", "forward_backward"), UPDATING),
    **dict.fromkeys(("sync_weights", "sync_weights_to_inference_engines", "update_ref_with_policy"), SYNCING),
    **dict.fromkeys(("save_checkpoints", "save_checkpoint", "save_hf_model"), SAVING),
    "data_loading": LOADING,
    "postprocess_generator_output": SCORING,
    "fwd_logprobs_values_reward": LOG_PROBS,
    "eval": EVALUATING,
}
_FIRST_IN_A_STEP = (GENERATING, LOADING, UPDATING)
_ENGINE = "generator.inference_engine.gpu_memory_utilization"
_NAMES = {
    **dict.fromkeys((GENERATING, EVALUATING, SYNCING), _ENGINE),
    LOG_PROBS: "trainer.micro_forward_batch_size_per_gpu",
    UPDATING: "trainer.micro_train_batch_size_per_gpu",
}


@guard(
    *both(f"{_TRAINER}.train"), Target(f"{_SUPERVISED}.train", "0.2"), subclasses=True, run_of=instance, **_phases.LEADS
)
def train(call: Call) -> None:
    trainer, is_rl = call.instance, call.target.class_name == "RayPPOTrainer"
    _phases.lead(call, call.run, call.place, _NAMES if is_rl else {}, steps=vars(trainer).get("total_training_steps"))
    policy = getattr(getattr(trainer.cfg, "trainer", None), "policy", None)
    if getattr(getattr(policy, "megatron_config", None), "async_dist_ckpt_save", False):
        call.run.position.checkpoint = None


@train.also(*both("utils.utils:Timer.__init__"), reads=["message"], inner=True)
def timer(call: Call) -> None:
    if (position := _phases.position_above(call)) and (phase := _TIMERS.get(call["message"])):
        position.enter(phase, call.notes["trainer"].global_step if phase in _FIRST_IN_A_STEP else None)


@train.also(*both(f"{_TRAINER}.eval"), inner=True, subclasses=True)
def evaluation(call: Call) -> None:
    _phases.visit(call, _phases.position_above(call), EVALUATING)


@train.also(
    *both(f"{_TRAINER}.save_checkpoints"), Target(f"{_SUPERVISED}.save_checkpoint", "0.2"), inner=True, subclasses=True
)
def checkpoint(call: Call) -> None:
    if position := _phases.position_above(call):
        step, settings = call.instance.global_step, call.instance.cfg
        folder = str(getattr(settings, "trainer", settings).ckpt_path)
        path = os.path.join(folder if _files.is_remote(folder) else os.path.abspath(folder), f"global_step_{step}")
        rotates = getattr(getattr(settings, "trainer", settings), "max_ckpts_to_keep", 0) > 0
        saved = Saved(step, path, rotates and not _files.is_remote(folder))
        _phases.visit(call, position, SAVING, lambda: _phases.has_saved(call, saved))


@train.also(*(_embeddings.loader(package) for package in ("skyrl", "skyrl_train")), inner=True)
def batch_is_loaded(call: Call) -> None:
    """The asynchronous trainer loads in the background, whatever phase it is in."""
    position, trainer = _phases.position_above(call), call.notes.get("trainer")
    is_for_training = getattr(call.instance, "_dataset", None) is getattr(trainer, "train_dataset", ())
    if position and trainer and is_for_training and not hasattr(trainer, "async_train_dataloader"):
        position.enter(LOADING, trainer.global_step)


@train.also(*AGENT_LOOP, reads=["prompt", "trajectory_id"])
def episode(call: Call) -> None:
    uid, prompt = str(getattr(call["trajectory_id"], "instance_id", "")), call["prompt"]
    dataset: Any = getattr(call.notes["trainer"], "train_dataset", None) if _phases.position_above(call) else None
    if dataset is not None:
        _phases.rollouts(
            call, "", 1, lambda: _prompts.source_rows(dataset, [uid]) if _prompts.holds(dataset, uid, prompt) else []
        )


def _role(call: Call) -> str:
    return f"{call.target.class_name.removesuffix('WorkerBase').lower().replace('ref', 'reference')} worker"


def _in_workers(method: str, *models: str) -> list[Target]:
    return [backend(f"workers.worker:{model}WorkerBase.{method}")[0] for model in models]


@train.also(*_in_workers("_forward_backward_micro", "Policy", "Critic"), reads=["experience"])
def micro_batch(call: Call) -> None:
    _phases.work(call, _role(call), UPDATING, _phases.tokens_in(call["experience"].sequences))


@train.also(*_in_workers("_forward_micro_batch", "Policy", "Critic", "Ref"), reads=["micro_batch"])
def forward_batch(call: Call) -> None:
    _phases.work(call, _role(call), LOG_PROBS, _phases.tokens_in(call["micro_batch"]["sequences"]))


@train.also(*_in_workers("optim_step", "Policy", "Critic"))
def optimizer_step(call: Call) -> None:
    _phases.worker_steps(call, _role(call))
