"""The events and fields that verl's pieces must deliver in one process. test_main_ppo.py has the whole command."""

import math
from types import SimpleNamespace
from unittest import mock

import torch
from transformers import AutoModelForCausalLM
from verl.trainer.ppo.ray_trainer import RayPPOTrainer
from verl.utils.tracking import Tracking

from integrations import conformance, proof
from integrations.conformance import EVERY_RL_LOOP, ONLINE, Trainer
from integrations.verl import rig
from integrations.verl.rig import VERSION

ACTOR = "actor_rollout_ref.actor"
SETTINGS = (
    "data.train_batch_size=2",
    "data.shuffle=false",
    "++data.dataloader_num_workers=0",
    "actor_rollout_ref.rollout.n=2",
    "trainer.total_epochs=1",
    f"{ACTOR}.ppo_mini_batch_size=2",
    f"{ACTOR}.ppo_micro_batch_size_per_gpu=4",
    f"{ACTOR}.use_torch_compile=false",
)
HAS_A_WORKER = proof.needs(VERSION[:2] == (0, 5) or VERSION >= (0, 9), "worker that runs without a GPU or FSDP")


def engine(model, optimizer):
    """Return an update through a small subclass of BaseEngine, as verl's own engines need a process group."""
    from verl.workers.engine.base import BaseEngine

    class Engine(BaseEngine):
        model_config = SimpleNamespace()

        def forward_backward_batch(self, data, loss_function=None, forward_only=False):
            model(data["responses"], labels=data["responses"]).loss.backward()

        def optimizer_step(self):
            norm = float(torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0))
            optimizer.step()
            optimizer.zero_grad()
            return norm

    worker = Engine()
    worker.module, worker.optimizer = model, optimizer
    return lambda batch: (worker.forward_backward_batch(batch.batch), worker.optimizer_step())


def older_actor(model, optimizer, config):
    from verl.utils.profiler import performance
    from verl.workers.actor.dp_actor import DataParallelPPOActor

    def update(batch):
        inputs = torch.cat([batch.batch["prompts"], batch.batch["responses"]], dim=1)
        batch.batch.update({"input_ids": inputs, "position_ids": torch.arange(6).repeat(len(batch), 1)})
        batch.meta_info["temperature"] = 1.0
        with mock.patch.object(performance, "_get_current_mem_info", lambda *_: (0, 0, 0, 0)):
            actor.update_policy(batch)

    config.ppo_mini_batch_size = 4  # as verl's worker does, for the responses to 2 prompts
    with mock.patch.object(torch.distributed, "get_rank", lambda: 0):
        actor = DataParallelPPOActor(config, model, optimizer)
    return update


class SmallTrainer(RayPPOTrainer):
    """It has verl's dataset, loader, logger and advantages, with made-up rollouts and a worker in this process."""

    def __init__(self):
        rows = [{"prompt": proof.chat(f"Door {number}?"), "data_source": "toy"} for number in range(4)]
        files = (f"data.{name}_files={rig.parquet(rows)}" for name in ("train", "val"))
        self.config, self.tokenizer, self.processor = rig.config(*files, *SETTINGS), proof.tokenizer(), None
        self._create_dataloader(None, None, None, None)

    def fit(self, first_score):
        logger = Tracking("project", "run", "console")
        model = AutoModelForCausalLM.from_pretrained(proof.model_folder())
        optimizer = torch.optim.AdamW(model.parameters(), 0.01)
        actor = self.config.actor_rollout_ref.actor
        update = engine(model, optimizer) if VERSION >= (0, 6) else older_actor(model, optimizer, actor.copy())
        advantages, self.global_steps = [], 1
        for _ in self.train_dataloader:
            batch = rig.rollouts([first_score, 1.0, 0.0, 1.0], "aabb")
            batch.batch["old_log_probs"] *= 7.8
            batch.batch["rollout_log_probs"] = batch.batch["old_log_probs"] + 0.001
            advantages.append(rig.advantages(batch))
            update(batch)
            logger.log({"critic/advantages/mean": 0.0}, self.global_steps)
            self.global_steps += 1
        return advantages, model.state_dict()


def training(first_score=0.0):
    return lambda: SmallTrainer().fit(first_score)


WITH_A_NAN_REWARD = training(math.nan)
EVENTS = {
    "Dataset": "length dropped",
    "TrainingSet": "rows",
    "Rollouts": "any_advantage no_loss_tokens other_signal",
    "EngineGap": "step log_prob_gap absolute_gap plain_sampling lagging",
    "Step": "log_prob_gap absolute_gap",
}


@HAS_A_WORKER
def test_a_healthy_run():
    lacking = ("skipped",) if VERSION >= (0, 6) else ()  # it is known only of verl's own engines
    conformance.assert_conforms("verl", Trainer(training(), [EVERY_RL_LOOP, EVENTS], watched=ONLINE, lacking=lacking))
