"""`python -m` this with megatron-core on the path. It takes steps with Megatron's optimizers under verl's BaseEngine.

The engine itself and the optimizer's constructor need CUDA, so a few lines stand in for them. It prints two summaries.
"""

import json
import math
from types import SimpleNamespace

import torch
from megatron.core.optimizer import OptimizerConfig
from megatron.core.optimizer.optimizer import ChainedOptimizer, FP32Optimizer
from tensordict import TensorDict
from verl.workers.engine.base import BaseEngine

from integrations import proof


def megatrons(module):
    optimizer = object.__new__(FP32Optimizer)
    vars(optimizer).update(optimizer=torch.optim.AdamW(module.parameters()), config=OptimizerConfig())
    optimizer.is_stub_optimizer = False
    return optimizer


class Engine(BaseEngine):
    model_config = SimpleNamespace()

    def __init__(self):
        self.module = [torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)]
        self.optimizer = ChainedOptimizer(list(map(megatrons, self.module)))

    def forward_backward_batch(self, data, loss_function=None, forward_only=False):
        torch.nn.Sequential(*self.module)(data["rows"]).sum().backward()

    def optimizer_step(self):
        for each in self.optimizer.chained_optimizers:
            each.optimizer.step()
        return 1.0

    def save_checkpoint(self, local_path):
        print("saved")


def training(last_weight):
    def action():
        engine = Engine()
        for _ in range(3):
            engine.forward_backward_batch(TensorDict(rows=torch.ones(1, 2), batch_size=1))
            engine.optimizer_step()
        engine.module[0].weight.data[0, 0] = last_weight
        engine.save_checkpoint("unused")

    return action


if __name__ == "__main__":
    print(json.dumps([proof.summary(training(weight)) for weight in (0.0, math.nan)]))
