"""In the place of the GPU workers: SkyRL's own FSDP strategy, which steps a tiny model that is not sharded."""

import contextlib
import functools
import importlib
import itertools
import math
import sys
from types import SimpleNamespace
from unittest import mock

import torch

from integrations import proof
from integrations.skyrl import rig

_BACKEND = "skyrl_train" if rig.LEGACY else "skyrl.backends.skyrl_train"


@functools.cache
def strategy_class():
    importlib.import_module("peft")  # before it can find the stand-in
    sys.modules["flash_attn.bert_padding"] = SimpleNamespace(pad_input=None, unpad_input=None)
    return importlib.import_module(f"{_BACKEND}.distributed.fsdp_strategy").FSDPStrategy


class Worker:
    """`bad` holds the backward passes that give NaN, counted from 1."""

    def __init__(self, settings, *, bad=(), rate=0.01, dtype=torch.float32, clips=True):
        from transformers import AutoModelForCausalLM

        self.model = AutoModelForCausalLM.from_pretrained(proof.model_folder()).to(dtype)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), rate)
        self.strategy = strategy_class()(settings.policy.fsdp_config, fsdp_strategy=settings.strategy)
        self.strategy.max_norm *= clips
        self._bad, self._passes = bad, itertools.count(1)

    def backward(self):
        ids = torch.arange(100, 108)[None]
        (self.model(ids, labels=ids).loss * (math.nan if next(self._passes) in self._bad else 1)).backward()

    def step(self):
        norm = self.strategy.optimizer_step(self.optimizer, self.model, None, name="actor")
        return None if norm is None else float(norm)

    def save(self, folder):
        self.strategy.world_size = 1
        with (
            mock.patch.multiple(torch.distributed, barrier=mock.DEFAULT, get_rank=lambda: 0),
            mock.patch.object(torch.cuda, "synchronize"),
            contextlib.redirect_stdout(None),
        ):
            self.strategy.save_checkpoint(self.model, str(folder), 0, self.optimizer)


def training(rows, *, settings=None, edit=None, score=None, kl=0.0, logs=False, **options):
    """An action that runs the trainer's own update loop too, and returns the weights."""

    def action():
        scoring = {"score": score} if score else {}
        trainer = rig.build(rig.config(**settings or {}), rows=rows, edit=edit and edit(), **scoring)
        worker = Worker(trainer.cfg.trainer, **options)
        del trainer.train_critic_and_policy
        if logs:
            trainer.tracker = rig.module("utils.tracking").Tracking("project", "run", "console", trainer.cfg)

        def forward_backward(model, batch, *_, **__):
            worker.backward()
            utilities = importlib.import_module(f"{_BACKEND}.workers.worker_utils")
            gaps = getattr(utilities, "compute_minibatch_rollout_logprob_diff_metrics", lambda *_: {})
            engine = batch.get("rollout_logprobs")
            metrics = {"policy_loss": 0.25, "policy_entropy": 1.5, "policy_kl": kl} | gaps(
                torch.full_like(batch["advantages"], -1.0), engine, batch["loss_mask"]
            )
            return SimpleNamespace(metrics=metrics) if hasattr(rig.TRAINER, "loss_fn_outputs_to_tensor") else metrics

        trainer.dispatch.forward_backward_from_staged = forward_backward
        trainer.dispatch.optim_step = lambda model: worker.step()
        rig.finish(trainer)
        return worker.model.state_dict()

    return action
