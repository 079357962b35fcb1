"""What comparing rollouts with the engine's answers adds to a step of an agent that takes two turns."""

import random

import rlguard
from integrations.benchmarks import trl_cost
from integrations.benchmarks.ratios import seconds
from integrations.trl import agent, rig
from rlguard.adapters import _episodes
from rlguard.events import Trajectories, Turn
from rlguard.rules.tokens import unsampled_token

STEPS, TURNS, TOKENS = 804, 32, 512


def long_rollout():
    draws, ids, mask, turns = random.Random(0), [], [], []
    for _ in range(TURNS):
        page, answer = (draws.choices(range(150_000), k=TOKENS) for _ in range(2))
        ids, mask = ids + page, mask + [0] * TOKENS + [1] * TOKENS
        turns.append(Turn(len(ids), tuple(ids[-16:]), tuple(answer), (-1.0,) * TOKENS))
        ids += answer

    def compare():
        event = Trajectories(**_episodes.rows([()], [ids], [mask]), log_probs=[(-1.0,) * len(ids)], turns=turns)
        assert not list(unsampled_token.check.find(event))

    print(f"comparing one rollout of {len(ids)} tokens in {TURNS} turns: {seconds(compare, 20) * 1000:.1f} ms")


if __name__ == "__main__":
    rlguard.install()
    _episodes._FIRST = 10**9  # every rollout is compared, because a median would hide a sample
    given = {"reward_funcs": rig.alternating, "rollout_func": agent.searching(tokens=24)}
    trl_cost.whole_steps(
        "GRPO", rig.PROMPTS[:1] * STEPS, given, steps=STEPS, label="a GRPO step of an agent, tiny model"
    )
    long_rollout()
