"""Run by torchrun. Several faults share one job, as starting it takes long. Each rank saves what it ended on."""

import math
import os
import sys
from unittest import mock

import rlguard


def infinite_reward_on_rank_1(rig, rank):
    rewards = [math.inf if rank else 0.0, 1.0, 2.0, 3.0]
    return rig.scored("RLOO", rewards, max_steps=2, ddp_backend="gloo")()


def one_identical_pair(rig, size):
    pairs = [rig.pair(rejected=" left"), *(rig.pair("?" * number) for number in range(1, size))]
    return rig.training("DPO", pairs, ddp_backend="gloo", max_steps=-1, num_train_epochs=1)()


def pair_guard_fails_on_rank_1(rig, rank):
    """With 9 rows a rank takes three steps, and with 8 two, so a drop on one rank would hang the other."""
    from rlguard.adapters.trl import identical_pairs
    from rlguard.core import policy

    with mock.patch.object(policy, "PATIENCE", 1.0):
        if rank:
            mock.patch.object(identical_pairs, "_announce", None).start()
        return one_identical_pair(rig, 9)


def bad_gradient_on_rank_1(rig, rank, *passes):
    texts = [{"text": f"Door {number}"} for number in range(8)]
    return rig.training("SFT", texts, model=rig.spoiled(*passes * rank), ddp_backend="gloo", max_steps=7)


def stops(rig, rank, folder):
    """Every step is bad on rank 1. Then its weights are ruined just before a checkpoint, which rank 0 would write."""
    from transformers import TrainerCallback

    from integrations import proof

    class Ruins(TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            model.model.norm.weight.data[0] *= math.nan if rank else 1

    saving = {"save_strategy": "steps", "save_steps": 1, "output_dir": folder, "ddp_backend": "gloo"}
    ruined = rig.training("SFT", [{"text": "Door"}] * 8, given={"callbacks": [Ruins()]}, **saving)
    return [str(proof.outcome(each).error) for each in (bad_gradient_on_rank_1(rig, rank, *range(9)), ruined)]


def dashboard_with_a_fault_on_rank_1(rig, rank):
    """And one that both ranks have."""
    rlguard.rule("acme/rank-1", on=rlguard.Step)(lambda step: rlguard.Fault("here") if rank else None)
    trainer = rig.build("SFT", [{"text": "Door"}] * 8, model=rig.spoiled(1), ddp_backend="gloo", max_steps=3)
    trainer.train()
    return {key: value for key, value in trainer.state.log_history[-1].items() if "rlguard" in key}


def lengths_of_all_ranks(rig):
    from rlguard.events import Rollouts
    from rlguard.rules import catalogue
    from rlguard.rules.rewards import no_signal

    seen = []
    spy = no_signal.RULE.on(Rollouts)(lambda rollouts: seen.append((rollouts.lengths, rollouts.ranks)) or ())
    with mock.patch.object(catalogue, "CHECKS", [*catalogue.CHECKS, spy]):
        rig.scored("GRPO", rig.alternating, group=2, ddp_backend="gloo")()
    return seen


if __name__ == "__main__":
    folder, activation = sys.argv[1:]
    if activation == "install":
        rlguard.install(log_dir=f"{folder}/logs")
    import torch

    from integrations.trl import rig

    rank = int(os.environ["RANK"])
    runs = [infinite_reward_on_rank_1(rig, rank), one_identical_pair(rig, 5)]
    saved = {"lengths": lengths_of_all_ranks(rig)}
    if activation == "install":
        runs.append(pair_guard_fails_on_rank_1(rig, rank))
    else:
        runs.append(bad_gradient_on_rank_1(rig, rank, 2)())
        saved["stops"] = stops(rig, rank, folder)
        saved["metrics"] = dashboard_with_a_fault_on_rank_1(rig, rank)
    torch.save(saved | {"runs": [vars(run) for run in runs]}, f"{folder}/{rank}.pt")
    torch.distributed.destroy_process_group()
