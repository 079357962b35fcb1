"""Batch sizes that verl's own validation accepts. test_main_ppo.py has some of them in the whole command."""

from types import SimpleNamespace

import pytest
import torch
from verl.trainer.ppo.ray_trainer import RayPPOTrainer
from verl.utils import config as config_utils
from verl.utils.seqlen_balancing import rearrange_micro_batches

from integrations import proof
from integrations.proof import needs, prove, untouched
from integrations.verl import rig
from integrations.verl.rig import VERSION

ENGINE_WORKERS = VERSION >= (0, 8)
with_engines = needs(ENGINE_WORKERS, "engine workers by default")
OLDER = {"trainer.use_v1": False} if VERSION >= (0, 9) else {}
MINI, MICRO = "actor.ppo_mini_batch_size", "actor.ppo_micro_batch_size_per_gpu"
LOG_PROBS, WORKERS = "rollout.log_prob_micro_batch_size_per_gpu", "rollout.agent.num_workers"
BUDGET = {"actor.use_dynamic_bsz": True, "data.max_prompt_length": 2, "data.max_response_length": 60}


def validation(changes, reference=False, critic=False):
    """64 responses on 4 GPUs. Names that start with actor, rollout or ref are under actor_rollout_ref."""
    settings = {"trainer.n_gpus_per_node": 4, "data.train_batch_size": 16, "rollout.n": 4, "rollout.name": "vllm"}
    settings |= {MINI: 8, MICRO: 2, LOG_PROBS: 2} | changes
    nested = ("actor", "rollout", "ref", "model")
    config = rig.config(
        *(f"{'actor_rollout_ref.' * name.startswith(nested)}{name}={each}" for name, each in settings.items())
    )
    if hasattr(config_utils, "validate_config"):
        return lambda: config_utils.validate_config(config, reference, critic)
    return lambda: RayPPOTrainer._validate_config(
        SimpleNamespace(config=config, use_reference_policy=reference, use_critic=critic)
    )


def assert_every_suggestion_works(shown, changes, **roles):
    suggestions = shown.finding.details["nearest"]
    assert suggestions
    for name, values in suggestions.items():
        for value in values:
            run = proof.guarded(validation(changes | {name.removeprefix("actor_rollout_ref."): value}, **roles))
            assert run.result is None and not run.findings, (name, value, run)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        OLDER,
        {MICRO: 8},
        BUDGET | {"actor.ppo_max_token_len_per_gpu": 62, MICRO: 7, LOG_PROBS: 7},
        BUDGET
        | {
            "actor.ppo_max_token_len_per_gpu": 31,
            "actor.ulysses_sequence_parallel_size": 2,
            "model.use_remove_padding": True,
        },
        {"actor.ulysses_sequence_parallel_size": 2, "model.use_remove_padding": True, MICRO: 16},
        *[{"trainer.val_only": True, MICRO: 16}] * (VERSION >= (0, 5)),
    ],
    ids=str,
)
def test_sizes_that_work(changes):
    untouched(validation(changes))


@pytest.mark.parametrize("micro", [16, 3])
def test_a_micro_batch_that_does_not_divide_a_gpus_share(micro):
    shown = prove(validation({MICRO: micro}), "batch-stride", "raise", f"{MICRO}={micro}", "data-parallel size=4")
    assert shown.bare is None
    assert shown.finding.details["nearest"][f"actor_rollout_ref.{MICRO}"] == ([8] if micro == 16 else [2, 4])
    assert_every_suggestion_works(shown, {MICRO: micro})


@with_engines
def test_that_micro_batch_fails_an_assertion_that_has_no_numbers():
    from verl.utils import tensordict_utils
    from verl.workers.engine.utils import prepare_micro_batches

    share = rig.rollouts([0.0] * 8).batch
    tensordict_utils.assign_non_tensor(share, use_dynamic_bsz=False, micro_batch_size_per_gpu=16)
    assert proof.outcome(lambda: prepare_micro_batches(share)).is_a(AssertionError, "must be divisible")


@needs(VERSION >= (0, 5), "agent loop")
def test_responses_that_do_not_divide_among_the_agent_workers():
    changes = OLDER | {"rollout.mode": "async", WORKERS: 6}
    shown = prove(validation(changes), "batch-stride", "raise", "64 is not a multiple of 6", f"{WORKERS} to 4 or 8")
    assert proof.outcome(lambda: rig.rollouts([0.0] * 64).chunk(6)).is_a(AssertionError, "equal chunk")
    assert_every_suggestion_works(shown, changes)


@needs(VERSION >= (0, 9), "V1 trainer")
def test_v1_splits_unevenly_and_pads():
    untouched(validation({WORKERS: 6, MINI: 6}))


def test_a_batch_that_is_no_multiple_of_the_mini_batch():
    changes = OLDER | {MINI: 6}
    if ENGINE_WORKERS:
        assert_every_suggestion_works(
            prove(validation(changes), "batch-stride", "raise", "16 is not a multiple of 6"), changes
        )
    else:
        untouched(validation(changes))


@with_engines
def test_a_mini_batch_that_does_not_divide_among_the_gpus():
    changes = BUDGET | {"rollout.n": 1, MINI: 2}
    assert_every_suggestion_works(
        prove(validation(changes), "batch-stride", "raise", "2 is not a multiple of 4"), changes
    )


@pytest.mark.parametrize("name", [LOG_PROBS, "ref.log_prob_micro_batch_size_per_gpu"])
def test_a_micro_batch_for_log_probs(name):
    changes = {"ref.log_prob_micro_batch_size_per_gpu": 2, name: 5}
    if ENGINE_WORKERS:
        shown = prove(validation(changes, reference=True), "batch-stride", "raise", f"{name} to 4 or 8")
        assert_every_suggestion_works(shown, changes, reference=True)
    else:
        untouched(validation(changes, reference=True))


def test_a_token_budget_below_one_sequence():
    changes = BUDGET | {"actor.ppo_max_token_len_per_gpu": 32}
    action = "warn" if ENGINE_WORKERS else "raise"
    shown = prove(validation(changes), "batch-stride", action, "actor.ppo_max_token_len_per_gpu to 62 or more")
    assert len(shown.findings) == 1
    batch = rig.rollouts([0.0, 1.0], lengths=[5, 60], width=60).batch
    batch["input_ids"] = torch.ones_like(batch["attention_mask"])
    assert proof.outcome(lambda: rearrange_micro_batches(batch, 32)).is_a(AssertionError, "max_token_len")
