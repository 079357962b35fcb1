import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from integrations import proof
from integrations.proof import Crash, prove, untouched
from integrations.skyrl import gpus, rig
from integrations.skyrl.rig import LEGACY, VERSION, training

CRITIC = {"critic__model__path": "toy", "algorithm__advantage_estimator": "gae"}
MEGATRON = {
    f"{model}__megatron_config__{kind}_parallel_size": 2
    for model in ("policy", "ref")
    for kind in ("tensor_model", "pipeline_model", "context")
} | {"strategy": "megatron", "placement__policy_num_nodes": 6, "placement__ref_num_nodes": 6}
STEP_WISE = {"generator__step_wise_trajectories": True}


def test_every_guard_attaches():
    """skyrl-train's FSDP strategy imports a name that its own package lacks."""
    proof.assert_every_guard_attaches(rig.PACKAGE, *["its module does not import here"] * rig.LEGACY)


def test_dp_6_n_4_batch_2_stops_before_any_rollout_and_says_to_use_3():
    phrases = ["cut to 0", "policy dp 6, ref dp 6", "stride 3", "trainer.train_batch_size=3", "RayPPOTrainer\n"]
    shown = prove(training({"batch": 2, "n": 4, "dp": 6}), "batch-stride", "raise", *phrases)
    assert shown.bare.is_a(ValueError, "zero-size array")
    assert rig.build.engine.rollouts == 0
    assert len(untouched(training({"batch": 3, "n": 4, "dp": 6}, rows=6))) == 2


@pytest.mark.parametrize(
    ("layout", "phrase"),
    [
        ({"batch": 4, "n": 5, "dp": 8}, "train_batch_size=8"),
        ({"batch": 4, "n": 1, "dp": 2, **CRITIC, "placement__critic_num_gpus_per_node": 3}, "critic dp 3"),
        ({"batch": 2, "n": 4, "dp": 2, "placement__ref_num_gpus_per_node": 3}, "ref dp 3"),
        ({"batch": 4, "n": 5, "dp": 8, "policy__sequence_parallel_size": 2}, "policy dp 4, ref dp 8"),
        *[({"batch": 2, "n": 4, "dp": 8, **MEGATRON}, "policy dp 6")] * (VERSION >= (0, 3)),
    ],
)
def test_each_source_of_a_dp_size(layout, phrase):
    assert isinstance(prove(training(layout, rows=8), "batch-stride", "raise", phrase, "RayPPOTrainer\n").bare, Crash)


@pytest.mark.parametrize(
    "layout",
    [
        {"batch": 4, "n": 1, "dp": 2, "placement__critic_num_gpus_per_node": 3},
        {"batch": 2, "n": 4, "dp": 2, "placement__ref_num_gpus_per_node": 3, "algorithm__use_kl_loss": False},
        {"batch": 4, "n": 5, "dp": 8, "policy__sequence_parallel_size": 2, "ref__sequence_parallel_size": 2},
        {"generator__batched": True},
        {"algorithm__advantage_estimator": "rloo"},
        {"algorithm__advantage_estimator": "reinforce++"},
        CRITIC,
        *[STEP_WISE] * (not LEGACY),
    ],
)
def test_healthy_runs_train_on_identical_batches(layout):
    assert untouched(training(layout, rows=8))


def test_a_batch_that_loses_some_prompts():
    layout = {"batch": 4, "n": 4, "dp": 6}
    if VERSION < (0, 2):
        assert len(prove(training(layout), "batch-stride", "warn", "cut to 3").bare) == 1
    else:
        assert prove(training(layout), "batch-stride", "raise", "cut to 3", "=3,").bare.is_a(AssertionError)
        assert rig.build.engine.rollouts == 0
    refilled = training(layout | {"algorithm__dynamic_sampling__type": "filter"}, rows=8)
    assert len(prove(refilled, "batch-stride", "warn", "cut to 3").bare) == 1


def test_the_fully_async_trainer_is_left_alone():
    assert len(untouched(training(**rig.fully_async(batch=2, n=4, dp=6)))) == 2


def test_a_subclass_with_its_own_loop_is_stopped_only_when_it_truncates():
    class Wrapping(rig.TRAINER.RayPPOTrainer):
        def train(self):
            return super().train()

    prove(training({"batch": 2, "n": 4, "dp": 6}, cls=Wrapping), "batch-stride", "raise", "_remove_tail_data")
    assert rig.build.engine.rollouts == 0


def test_no_prompts_in_is_not_the_strides_fault():
    assert untouched(lambda: rig.build(rig.config(3, 4, 6))._remove_tail_data([])) == []


def test_the_verdict_agrees_with_skyrls_own_truncation():
    trainer = rig.build(rig.config())

    @settings(max_examples=200)
    @given(st.integers(1, 24), st.integers(1, 8), *[st.integers(1, 8)] * 3)
    def agrees(prompts, samples, policy, critic, ref):
        trainer.cfg.generator.n_samples_per_prompt = samples
        trainer.policy_model, trainer.critic_model, trainer.ref_model = map(gpus.workers, (policy, critic, ref))
        gpus.connect(trainer, rig.TRAINER, [])
        kept = len(trainer._remove_tail_data([0] * prompts))
        run = proof.guarded(lambda: trainer._remove_tail_data([0] * prompts))
        assert [(each.action, each.details["kept"]) for each in run.findings] == (
            [] if kept == prompts else [("warn" if kept else "raise", kept)]
        )
        for finding in run.findings:
            assert len(trainer._remove_tail_data([0] * finding.details["nearest"])) == finding.details["nearest"]

    agrees()
