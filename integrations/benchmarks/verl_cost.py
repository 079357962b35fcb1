"""Measures verl's guarded `collate_fn` and `compute_advantage` against the bare ones, in CPU time."""

import functools
import inspect
import random
import time

from verl.trainer.ppo import ray_trainer
from verl.utils.dataset import rl_dataset

import rlguard
from integrations.benchmarks import ratios
from integrations.proof import chat
from integrations.verl import rig

if __name__ == "__main__":
    rlguard.install()
    compare = functools.partial(ratios.compare, target=1.10, clock=time.process_time)
    source = {
        "prompt": chat("Hi"),
        "data_source": "toy",
        "reward_model": {"ground_truth": "1"},
        "extra_info": {"index": 0},
    }
    rows = list(rig.dataset([source] * 256))
    collate, advantage = rl_dataset.collate_fn, ray_trainer.compute_advantage
    bare_collate, bare_advantage = inspect.unwrap(collate), inspect.unwrap(advantage)
    compare("collate_fn, 256 rows", lambda: bare_collate(rows), lambda: collate(rows), repeats=10)

    draws = random.Random(0)
    scores, lengths = [float(draws.random() < 0.7) for _ in range(1024)], [draws.randint(1, 1024) for _ in range(1024)]
    batch = rig.rollouts(scores, [str(row // 8) for row in range(1024)], lengths, width=1024)
    for estimator in ("grpo", "gae"):
        compare(
            f"compute_advantage, {estimator}, 1,024 rows of 1,024",
            lambda estimator=estimator: bare_advantage(batch, estimator, config=rig.ALGORITHM),
            lambda estimator=estimator: advantage(batch, estimator, config=rig.ALGORITHM),
            rounds=40 if estimator == "grpo" else 8,
            repeats=4,  # the allocator may fault 8 MB in on every other call, which must not fall to one side
        )
