"""Whether the model learns: the causes of no signal, blind reward functions, the engine's gap, and the older actor."""

import asyncio
import copy
import itertools
import json
import math
import signal
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from verl.workers import reward_manager

from integrations import proof
from integrations.proof import needs, prove, untouched
from integrations.verl import rig
from integrations.verl.rig import ESTIMATORS, VERSION, advantages, rollouts

HAS_REWARD_LOOP = VERSION >= (0, 7, 1)


def steps(count, scores, uids=None, estimator="grpo", **tensors):
    def action():
        batches = [rollouts(scores, uids, [4] * len(scores)) for _ in range(count)]
        for batch in batches:
            batch.batch.update(tensors)
        return [advantages(batch, estimator) for batch in batches]

    return action


def test_identical_and_differing_responses_that_tie():
    prove(steps(10, [1.0, 1.0, 0.0, 0.0], "aabb"), "no-signal", "warn", "the same tokens", "seeds")
    prove(
        steps(10, [1.0, 1.0, 0.0, 0.0], "aabb", responses=torch.arange(16).view(4, 4)),
        "no-signal",
        "warn",
        "same reward",
    )


def test_rewards_that_vary_while_every_token_is_masked():
    prove(steps(10, [1.0, 0.0], response_mask=torch.zeros(2, 4).long()), "no-signal", "warn", "masked", "response_mask")
    untouched(steps(12, [1.0, 0.0], response_mask=torch.eye(2, 4).long().flip(1)))


@needs("rloo_vectorized" in ESTIMATORS, "rloo_vectorized")
def test_groups_of_one_are_named_at_once():
    shown = prove(steps(1, [1.0, 0.0, 0.5], "abc", "rloo_vectorized"), "no-signal", "warn", "rollout.n to 2")
    assert not shown.bare[0]["advantages"].any()


def test_plain_grpo_keeps_the_scores_of_groups_of_one():
    assert untouched(steps(12, [1.0, 0.0, 0.5], "abc"))[0]["advantages"].any()


def with_engines(engines):
    """Each is a table of next-token scores, as the trainer's is."""

    def action():
        draws = torch.Generator().manual_seed(0)
        for engine, trainer in engines():
            context = torch.randint(len(engine), (8, 64), generator=draws)
            tokens = torch.multinomial(engine.softmax(-1)[context.flatten()], 1, generator=draws).view(8, 64)
            batch = rollouts([0.0, 1.0] * 4, lengths=[64] * 8, width=64)
            for name, table in (("rollout_log_probs", engine), ("old_log_probs", trainer)):
                batch.batch[name] = table.log_softmax(-1)[context, tokens]
            if VERSION >= (0, 6):
                from verl.utils.debug.metrics import calculate_debug_metrics

                calculate_debug_metrics(batch)
            advantages(batch)

    return action


TABLE, NOISE = torch.randn(2, 50, 50, generator=torch.Generator().manual_seed(0)) * 3


@pytest.mark.parametrize(
    ("engines", "phrase"),
    [
        (lambda: [(TABLE, TABLE + 1e-3 * NOISE), (TABLE.roll(1, 1), TABLE)], "up from"),
        (lambda: [(TABLE * 0, TABLE)], "from the first batch"),
        (lambda: [(TABLE, TABLE + (1e-3 + 0.03 * step) * NOISE) for step in range(12)], "drifting"),
    ],
    ids=["scrambled", "dummy", "stale"],
)
def test_an_engine_with_other_weights(engines, phrase):
    prove(with_engines(engines), "policy-mismatch", "warn", phrase)


@pytest.mark.parametrize("noise", [0, 0.01, 0.15])
def test_an_engine_that_only_rounds_differently(noise):
    untouched(with_engines(lambda: [(TABLE + noise * NOISE, TABLE)] * 12))


def scoring(function, texts):
    words = copy.deepcopy(proof.tokenizer())
    words.add_special_tokens({"additional_special_tokens": ["</think>"]})

    async def in_the_loop(batches):
        from verl.experimental.reward_loop.reward_manager.naive import NaiveRewardManager

        manager = NaiveRewardManager(None, words, function)
        return [(await manager.run_single(batch))["reward_score"] for batch in batches]

    def action():
        batches = []
        for text in itertools.islice(itertools.cycle(texts), 40):
            ids = torch.tensor([words(text)["input_ids"]])
            batches.append(rollouts([0.0], lengths=[ids.shape[1]], width=ids.shape[1]))
            batches[-1].batch["responses"] = ids
        if HAS_REWARD_LOOP:
            return asyncio.run(in_the_loop(batches))
        manager = reward_manager.NaiveRewardManager(words, 0, function)
        return [float(manager(batch).sum()) for batch in batches]

    return action


def has_thought(solution_str, **_):
    return float("</think>" in solution_str)


def test_a_special_token_that_the_reward_function_looks_for():
    shown = prove(scoring(has_thought, ["so</think>left", "left"]), "dead-reward", "warn", "'</think>'", "16 of 32")
    assert not any(shown.bare)
    untouched(scoring(has_thought, ["so</think>left", *["left"] * 9]))
    untouched(scoring(lambda solution_str, **_: len(solution_str.replace("</think>", "")), ["so</think>left"]))


@needs(HAS_REWARD_LOOP, "reward loop")
@pytest.mark.parametrize("copes", [False, True])
def test_a_time_limit_that_needs_the_main_thread(copes):
    def score(solution_str, **_):
        right = float("left" in solution_str)
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
        except ValueError:
            right *= copes
        return {"score": right + len(solution_str) / 100, "acc": right}

    action = scoring(score, ["left", "right"])
    untouched(action) if copes else prove(action, "dead-reward", "warn", "'acc' was 0", "signal handler")


@needs(HAS_REWARD_LOOP, "reward loop")
def test_a_hard_task_with_no_time_limit():
    untouched(scoring(lambda **_: 0.0, ["left"]))


def older_actor(count, bad=(), rate=0.01):
    def action():
        from transformers import AutoModelForCausalLM
        from verl.utils.profiler import performance
        from verl.workers.actor.dp_actor import DataParallelPPOActor

        model, passes = AutoModelForCausalLM.from_pretrained(proof.model_folder()), itertools.count(1)
        model.model.norm.weight.register_hook(lambda gradient: gradient * math.nan if next(passes) in bad else gradient)
        settings = ("ppo_mini_batch_size=2", "ppo_micro_batch_size_per_gpu=2", "use_torch_compile=false")
        config = rig.config(*(f"actor_rollout_ref.actor.{each}" for each in settings)).actor_rollout_ref.actor
        with (
            mock.patch.object(performance, "_get_current_mem_info", lambda *_: (0, 0, 0, 0)),
            mock.patch.object(torch.distributed, "get_rank", lambda: 0),
        ):
            actor = DataParallelPPOActor(config, model, torch.optim.AdamW(model.parameters(), rate))
            for _ in range(count):
                batch = rollouts([1.0, 0.0])
                advantages(batch)
                inputs = torch.cat([batch.batch["prompts"], batch.batch["responses"]], dim=1)
                batch.batch.update({"input_ids": inputs, "position_ids": torch.arange(6).repeat(2, 1)})
                batch.batch["old_log_probs"] *= 7.8
                batch.meta_info["temperature"] = 1.0
                actor.update_policy(batch)
        return model.state_dict()

    return action


OLDER_ACTOR = needs(VERSION[:2] == (0, 5), "actor that runs without a GPU or FSDP")


@OLDER_ACTOR
def test_the_older_actor():
    untouched(older_actor(3))
    prove(older_actor(3, bad=[2]), "non-finite-step", "warn", "optimizer step 2", "has skipped")
    prove(older_actor(6, bad=range(9)), "non-finite-step", "raise", "5 steps in a row")
    prove(older_actor(11, rate=0.0), "frozen-weights", "warn", "the policy", "learning rate is 0")


@pytest.mark.processes
@needs(VERSION >= (0, 9), "BaseEngine that the stand-in fits")
def test_megatrons_chained_optimizer():
    done = proof.python("-m", "integrations.verl.on_megatron", variables={"PYTHONPATH": Path(sys.prefix, "extras")})
    assert done.returncode == 0, done.stderr
    healthy, ruined = json.loads(done.stdout.splitlines()[-1])
    assert "weights finite; 0 of 3 steps skipped; weights moved" in healthy
    assert "non-finite-step (raise)" in ruined and done.stdout.count("saved\n") == 1
