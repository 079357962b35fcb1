"""SkyRL's real config, dataset, generator and train() loop."""

import asyncio
import importlib
import importlib.util
import inspect
import json
import os
import tempfile
from collections import Counter
from pathlib import Path
from unittest import mock

import numpy as np
import skyrl_gym
from skyrl_gym.envs.base_text_env import BaseTextEnv

from integrations import checking, proof
from integrations.skyrl import gpus

LEGACY = importlib.util.find_spec("skyrl_train") is not None
PACKAGE = "skyrl_train" if LEGACY else "skyrl"
VERSION = (0, 0) if LEGACY else proof.version("skyrl")


def module(name):
    return importlib.import_module(f"{'skyrl_train' if LEGACY else 'skyrl.train'}.{name}")


TRAINER = module("trainer")


class OneTurn(BaseTextEnv):
    """Asks `score(row, attempt)` for the reward."""

    score = attempts = None

    def __init__(self, env_config=None, extras=None):
        super().__init__()
        self.row = extras["row"]

    def step(self, action):
        OneTurn.attempts[self.row] += 1
        reward = OneTurn.score(self.row, OneTurn.attempts[self.row] - 1)
        return {"observations": [], "reward": reward, "done": True, "metadata": {}}


skyrl_gym.register(id="one_turn", entry_point=OneTurn)


def config(batch=2, n=2, dp=1, **more):
    """`more` has __ for dots, and leaves out a leading "trainer"."""
    settings = {
        "logger": "console",
        "epochs": 1,
        "train_batch_size": batch,
        "policy_mini_batch_size": batch,
        "critic_mini_batch_size": batch,
        "max_prompt_length": 64,
        "placement__colocate_all": False,
        "placement__colocate_policy_ref": False,
        "placement__policy_num_gpus_per_node": dp,
        "placement__ref_num_gpus_per_node": dp,
        "placement__critic_num_gpus_per_node": dp,
        "eval_interval": -1,
        "ckpt_interval": -1,
        "resume_mode": "none",
        "dump_eval_results": False,
        "export_path": proof.SCRATCH.name,
        "generator__n_samples_per_prompt": n,
        "environment__env_class": "one_turn",
        "environment__skyrl_gym__max_env_workers": 0,
    } | more
    overrides = []
    for name, value in settings.items():
        section = "" if name.startswith(("generator", "environment")) else "trainer."
        overrides.append(f"{section}{name.replace('__', '.')}={json.dumps(value)}")
    if LEGACY:
        import hydra

        with hydra.initialize_config_dir(os.path.join(os.path.dirname(TRAINER.__file__), "config"), version_base=None):
            return hydra.compose("ppo_base_config", [*overrides, "generator.sampling_params.logprobs=0"])
    cfg = module("config").SkyRLTrainConfig.from_cli_overrides(overrides)
    # These would look for a Ray cluster.
    cfg.trainer.enable_ray_gpu_monitor = cfg.generator.inference_engine.enable_ray_prometheus_stats = False
    return cfg


def data_file(size, long=()):
    rows = [{"prompt": proof.chat("word " * 99 if row in long else f"Door {row}?"), "row": row} for row in range(size)]
    return str(checking.write_jsonl(Path(tempfile.mkdtemp(dir=proof.SCRATCH.name)) / "rows.jsonl", rows))


def dataset(size, long=()):
    return module("dataset").PromptDataset([data_file(size, long)], proof.tokenizer(), 64, num_workers=1)


def _dp_size(cfg, model):
    placement, settings = cfg.trainer.placement, getattr(cfg.trainer, model)
    gpus = getattr(placement, f"{model}_num_nodes") * getattr(placement, f"{model}_num_gpus_per_node")
    if cfg.trainer.strategy != "megatron":
        return gpus // settings.sequence_parallel_size
    sizes = [
        getattr(settings.megatron_config, f"{kind}_parallel_size")
        for kind in ("tensor_model", "pipeline_model", "context")
    ]
    return gpus // int(np.prod(sizes))


def _loader_without_workers(*args, **kwargs):
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(
        *args, **kwargs | {"num_workers": 0, "multiprocessing_context": None, "persistent_workers": False}
    )


def answer(number):
    return [100 + number % 7, 101, proof.tokenizer().eos_token_id], "stop"


def build(
    cfg,
    *,
    rows=4,
    long=(),
    evals=None,
    score=lambda row, attempt: float(attempt % 2),
    reply=answer,
    edit=None,
    cls=None,
):
    """`edit` changes the generator's output, as a user's own generator might."""
    module("utils.utils").validate_cfg(cfg)
    OneTurn.score, OneTurn.attempts = score, Counter()
    np.random.seed(0)
    engine = build.engine = gpus.Engine(reply)
    generator_class = module("generators.skyrl_gym_generator").SkyRLGymGenerator
    name = {"model_name": "toy"} if "model_name" in inspect.signature(generator_class).parameters else {}
    generator = generator_class(cfg.generator, cfg.environment.skyrl_gym, engine, proof.tokenizer(), **name)
    if edit:
        generate = generator.generate

        async def edited(batch):
            output = await generate(batch)
            edit(output)
            return output

        generator.generate = edited
    with mock.patch.object(module("utils.trainer_utils"), "StatefulDataLoader", _loader_without_workers):
        trainer = (cls or TRAINER.RayPPOTrainer)(
            cfg=cfg,
            tracker=mock.Mock(),
            tokenizer=proof.tokenizer(),
            train_dataset=dataset(rows, long),
            eval_dataset=evals and dataset(*evals),
            inference_engine_client=engine,
            generator=generator,
        )
    algorithm = cfg.trainer.algorithm
    used = {
        "policy": True,
        "critic": cfg.trainer.critic.model.path,
        "ref": algorithm.use_kl_loss or algorithm.use_kl_in_reward,
    }
    vars(trainer).update(
        {f"{model}_model": gpus.workers(_dp_size(cfg, model)) if on else None for model, on in used.items()}
    )
    trainer.batches = []
    gpus.connect(trainer, TRAINER, trainer.batches)
    return trainer


def finish(trainer):
    running = trainer.train()
    if inspect.isawaitable(running):
        asyncio.run(asyncio.wait_for(running, 20))
    return trainer.batches


def training(settings=None, **options):
    """An action that returns the batches that were trained on."""
    return lambda: finish(build(config(**settings or {}), **options))


def fully_async(**settings):
    settings |= {"fully_async__num_parallel_generation_workers": 2, "fully_async__max_staleness_steps": 0}
    if hasattr(config().trainer.fully_async, "enabled"):
        settings |= {"fully_async__enabled": True, "algorithm__policy_loss_type": "rollout_is"}
    return {"settings": settings, "cls": module("fully_async_trainer").FullyAsyncRayPPOTrainer}
