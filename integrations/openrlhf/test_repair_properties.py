import itertools
import math
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from openrlhf.trainer.ppo_utils.experience_maker import Experience, RemoteExperienceMaker

from integrations.openrlhf.rig import DOTTED, VERSION, flag
from integrations.repair_properties import GROUP, assert_repaired, spoiled_batches

ESTIMATORS = ["group_norm", "dr_grpo", "rloo", "reinforce_baseline", "reinforce", "gae"]
ESTIMATORS += ["flash_reinforce"] * (VERSION >= (0, 11))
INDEXED = VERSION >= (0, 8, 11)


def maker(estimator):
    settings = {
        "algo.advantage.estimator": estimator,
        "rollout.n_samples_per_prompt": GROUP,
        "reward.clip_range": (-10, 10),
    }
    settings |= {"algo.advantage.gamma": 1.0, "algo.advantage.lambd": 1.0, "algo.advantage.no_std_norm": False}
    args = SimpleNamespace(
        **{flag(name).lstrip("-"): value for name, value in settings.items()}, overlong_buffer_len=None
    )
    if DOTTED:
        from openrlhf.utils.config import hierarchize

        args = hierarchize(args)
    made = object.__new__(RemoteExperienceMaker)
    vars(made).update(args=args, strategy=SimpleNamespace(args=args), advantage_estimator=estimator)
    vars(made).update(kl_ctl=SimpleNamespace(value=0.0), initial_model_group=None)
    return made


def micro_batch(scores, rows):
    ones, rewards = torch.ones(len(rows), 2), torch.tensor([scores[row] for row in rows])
    fields = {"sequences": torch.ones(len(rows), 3).long(), "attention_mask": torch.ones(len(rows), 3).long()}
    fields |= {"action_mask": ones.long(), "action_log_probs": -ones, "base_action_log_probs": None, "kl": 0 * ones}
    fields |= {"values": ones / 4, "returns": None, "advantages": None, "info": {"reward": rewards.clone()}}
    return Experience(**fields, **({"index": rows, "rewards": rewards} if INDEXED else {}))


@pytest.mark.parametrize("estimator", ESTIMATORS)
@settings(max_examples=40)
@given(groups=spoiled_batches(math.nan, math.inf, -math.inf))
def test_the_repair_on_openrlhfs_own_estimators(estimator, groups):
    if estimator in ("reinforce", "gae"):  # they clip an infinity
        groups = [[each if math.isfinite(each) else math.nan for each in rewards] for rewards in groups]

    def advantages(groups):
        scores = list(itertools.chain(*groups))
        rows = list(range(len(scores)))
        # Dynamic batching deals a group's rows to different micro-batches, of unequal sizes.
        dealt = [rows[1::2], rows[::2]] if INDEXED else [rows]
        parts = maker(estimator).compute_advantages_and_returns([micro_batch(scores, each) for each in dealt])
        by_row = dict(
            zip(itertools.chain(*dealt), torch.cat([part.advantages[:, 0] for part in parts]).tolist(), strict=True)
        )
        return [by_row[row] for row in rows]

    assert_repaired(groups, advantages)
