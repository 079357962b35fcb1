"""Tells where a run of OpenRLHF's is, in its offline trainers and in its RL loop."""

import functools
import os
from typing import Any

from rlguard.adapters import _phases
from rlguard.adapters.openrlhf import _layout, _loop, _offline
from rlguard.adapters.openrlhf._flags import flag, value
from rlguard.adapters.transformers import _embeddings
from rlguard.core.lifecycle.position import Outstanding
from rlguard.events import Saved
from rlguard.patch.guard import RUN, Call, HookBody, Target, guard, instance
from rlguard.rules.phases import EVALUATING, GENERATING, LOADING, LOG_PROBS, SAVING, SYNCING, UPDATING

_STRATEGY = "openrlhf.utils.deepspeed.deepspeed:DeepspeedStrategy"
_GENERATOR = f"{_loop.GENERATOR}:SamplesGenerator"
_OLDER_GENERATOR = "openrlhf.trainer.ppo_utils.experience_maker:SamplesGenerator"
_PHASES = {"ppo_train": UPDATING, "evaluate": EVALUATING, "save_best_checkpoint": SAVING}


def _in_rl_trainers(method: str, since: str = "0.8.11", through: str | None = None) -> list[Target]:
    homes = ("ppo_trainer:PPOTrainer", "ppo_trainer_async:TrainingActor")
    return [Target(f"openrlhf.trainer.{home}.{method}", since, through, remote=True) for home in homes]


@guard(*_offline.FIT, *_in_rl_trainers("fit"), run_of=instance, **_phases.LEADS)
def fit(call: Call) -> None:
    trainer, is_rl = call.instance, call.target.remote
    call.memory(trainer.strategy)["run"] = call.run
    if is_rl:
        _phases.lead(call, call.run, call.place, _rl_names(trainer.args), steps=_rl_steps(trainer))
        if call.target.class_name == "TrainingActor":  # it begins by waiting for another process's rollouts
            done = call.keyword("global_step")
            call.run.position.enter(GENERATING, None if done is None else done + 1)
        return
    sizes = f"{flag('train.micro_batch_size')} or {flag('data.max_len')}"
    steps = len(trainer.train_dataloader) * trainer.epochs // trainer.strategy.accumulated_gradient
    names = dict.fromkeys((UPDATING, EVALUATING), sizes)
    _phases.lead(call, call.run, call.place, names, steps=steps or None, last_step=lambda: _steps_taken(trainer))


@fit.also(_embeddings.loader("openrlhf"), inner=True)
def batch_is_loaded(call: Call) -> None:
    if not (position := _phases.position_above(call)) or not call.outer:
        return
    trainer = call.notes["trainer"]
    loader = getattr(trainer, "train_dataloader", None)
    if loader is None or getattr(call.instance, "_dataset", None) is not getattr(loader, "dataset", None):
        _phases.visit(call, position, LOADING)
        return
    step, kind = _steps_taken(trainer) + 1, call.outer.target.class_name
    largest = position.memory.tokens.get(UPDATING, 0) if step == position.step else 0
    position.enter(LOADING, step)

    def has_loaded(error: BaseException | None) -> None:
        if error is None:
            tokens = sum(_phases.tokens_in(ids) or 0 for ids in _offline.ids_in(kind, call.result))
            position.memory.tokens[UPDATING] = max(largest, tokens)
            position.enter(UPDATING)

    call.afterwards(has_loaded)


@fit.also(
    *_offline.trainers("evaluate"),
    *_in_rl_trainers("evaluate")[:1],
    *_in_rl_trainers("ppo_train"),
    *_in_rl_trainers("save_best_checkpoint", "0.10"),
    inner=True,
)
def phase(call: Call) -> None:
    _phases.visit(call, _phases.position_above(call), _PHASES[call.target.function_name])


@fit.also(f"{_STRATEGY}.save_ckpt", reads=["save_dir", "tag"], inner=True)
def checkpoint(call: Call) -> None:
    if (position := _phases.position_above(call)) and call.outer and call.outer.target.function_name == "fit":
        path = os.path.abspath(os.path.join(call["save_dir"], call["tag"] or ""))
        _phases.visit(call, position, SAVING, lambda: _phases.has_saved(call, Saved(position.step or 0, path)))


@fit.also(f"{_STRATEGY}.save_model")
def model_is_saved(call: Call) -> None:
    """The offline commands save after the training."""
    if run := call.memory(call.instance).get("run"):
        _phases.visit_at_any_time(call, run, call.place, SAVING)


@fit.also(
    Target(f"{_GENERATOR}.generate_samples", "0.9.9"),
    Target(f"{_GENERATOR}.generate_eval_samples", "0.9.9"),
    Target(f"{_OLDER_GENERATOR}.generate_samples", "0.8.11", through="0.8.11"),
)
def generation(call: Call) -> None:
    """The asynchronous loop generates in a process of its own."""
    position, worker = _phases.position_for_work(call, "generator")
    if position.phase != EVALUATING:
        position.enter(GENERATING, None if worker else _step_after(call))
    call.afterwards(lambda _: position.outstanding.clear())


@fit.also(Target(f"{_GENERATOR}._dispatch_prompts_to_vllm", "0.9.9"), reads=["prompts"], inner=True)
def prompts_are_sent(call: Call) -> HookBody:
    """Each prompt's responses come back together, as one result of Ray's."""
    yield RUN
    generator, outstanding = call.instance, _phases.position_for_work(call, "generator")[0].outstanding
    samples = call.keyword("n_samples_per_prompt") or value(generator.args, "rollout.n_samples_per_prompt")
    is_for_training = call.outer and call.outer.target.function_name == "generate_samples"
    dataset = getattr(generator.prompts_dataloader, "dataset", None) if is_for_training else None
    for prompt in map(_key, call["prompts"]):
        earlier = outstanding[prompt].number if prompt in outstanding else 0
        outstanding[prompt] = Outstanding(earlier + samples, functools.partial(_loop.rows_in, dataset, [prompt]))


@fit.also(_loop.READ_RESPONSE, reads=["response"], inner=True)
def response_is_back(call: Call) -> None:
    position, prompt = _phases.position_for_work(call, "generator")[0], _key(call["response"].get("prompt"))
    if (known := position.outstanding.pop(prompt, None)) and known.number > 1:
        position.outstanding[prompt] = known._replace(number=known.number - 1)
    position.move()


@fit.also(_loop.MAKE_BATCH, inner=True)
def log_probs(call: Call) -> None:
    if position := _phases.position_above(call):
        position.enter(LOG_PROBS, _loop.step(call))


@fit.also(
    *_in_rl_trainers("broadcast_to_vllm", "0.9"), *_in_rl_trainers("_broadcast_to_vllm", through="0.8.11"), inner=True
)
def weights_are_sent(call: Call) -> None:
    _phases.visit(call, _phases.position_above(call), SYNCING)


@fit.also(*_in_rl_trainers("save_logs_and_checkpoints"), reads=["global_step"], inner=True)
def step_ends(call: Call) -> None:
    if not (position := _phases.position_above(call)):
        return
    args, step = call.instance.args, call["global_step"]
    saves = step % value(args, "ckpt.save_steps") == 0
    if saves:
        position.enter(SAVING)
    folder, tag = value(args, "ckpt.path"), f"global_step{step}"
    path = os.path.join(folder, f"{tag}_hf" if value(args, "ckpt.disable_ds") else os.path.join("_actor", tag))

    def has_ended(error: BaseException | None) -> None:
        if error is None:
            if saves and (value(args, "ckpt.save_hf") or not value(args, "ckpt.disable_ds")):
                rotates = _offline.can_spare() and not value(args, "ckpt.disable_ds")
                critic = [os.path.abspath(os.path.join(folder, "_critic", tag))]
                parts = critic if rotates and value(args, "critic.model_name_or_path") else []
                _phases.has_saved(call, Saved(step, os.path.abspath(path), rotates, parts))
            is_async = call.target.class_name == "TrainingActor"
            position.enter(GENERATING if is_async else UPDATING, step + is_async)

    call.afterwards(has_ended)


@fit.also(
    "openrlhf.trainer.ray.ppo_actor:ActorPPOTrainer.training_step",
    "openrlhf.trainer.ray.ppo_critic:CriticPPOTrainer.training_step",
    reads=["experience"],
)
def micro_batch(call: Call) -> None:
    role = "actor worker" if call.target.class_name == "ActorPPOTrainer" else "critic worker"
    _phases.work(call, role, UPDATING, _phases.tokens_in(call["experience"].sequences))


@fit.also(Target("deepspeed.runtime.engine:DeepSpeedEngine._take_model_step", framework="openrlhf"), inner=True)
def optimizer_step(call: Call) -> None:
    _phases.worker_steps(call, "worker")


@fit.also(Target("openrlhf.trainer.ray.vllm_engine:RolloutRayActor.generate_responses", "0.11", remote=True))
def episodes(call: Call) -> None:
    """The generator has counted them. Here the user's agent or reward function runs."""
    _phases.rollouts(call, "engine", 0, tuple)


def _steps_taken(trainer: Any) -> int:
    """An Actor holds its engine, while a reward model is one."""
    engine = trainer.model if hasattr(type(trainer.model), "backward") else trainer.model.model
    return int(engine.global_steps)


def _step_after(call: Call) -> int | None:
    """Up to 0.8, `fit` counts from 1. Later it holds the number of the step before."""
    loop = next((frame.f_locals for frame in call.callers() if frame.f_code.co_name == "fit"), {})
    return loop["global_step"] + 1 if type(loop.get("global_step")) is int else _loop.step(call)


def _rl_steps(trainer: Any) -> int | None:
    """The filter decides how many prompts a step takes."""
    args, dataset = trainer.args, getattr(getattr(trainer, "prompts_dataloader", None), "dataset", None)
    if dataset is None or value(args, "algo.dynamic_filtering_enable"):
        return None
    whole, rest = divmod(len(dataset), value(args, "rollout.batch_size"))
    takes_the_rest = _layout.trains_on_last_batch(args) if rest else False
    return None if takes_the_rest is None else int((whole + takes_the_rest) * value(args, "train.num_episodes")) or None


def _rl_names(args: Any) -> dict[str, str]:
    is_dynamic = value(args, "train.dynamic_batch_enable")
    return {
        **dict.fromkeys((GENERATING, EVALUATING, SYNCING), flag("vllm.gpu_memory_utilization")),
        LOG_PROBS: flag("rollout.max_tokens_per_gpu" if is_dynamic else "rollout.micro_batch_size"),
        UPDATING: flag("train.max_tokens_per_gpu" if is_dynamic else "train.micro_batch_size"),
    }


def _key(prompt: object) -> str:
    return prompt if isinstance(prompt, str) else ""
