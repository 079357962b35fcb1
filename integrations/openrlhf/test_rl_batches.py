"""Batch sizes, long prompts and lost gradients in `train_ppo_ray`, in one process."""

import contextlib
from unittest import mock

import pytest
from openrlhf.trainer.ray import launcher
from openrlhf.trainer.ray.ppo_actor import ActorPPOTrainer

from integrations import proof
from integrations.openrlhf.cpu_cli import training
from integrations.openrlhf.ppo_ray.command import (
    AGENT,
    HAS_EXECUTORS,
    RUNS_HERE,
    WITH_EXECUTORS,
    every_row,
    in_one_process,
    rows,
)
from integrations.openrlhf.rig import LONG, VERSION, flag
from integrations.proof import needs, prove, untouched

pytestmark = RUNS_HERE
long_tail = pytest.mark.long_tail

FILTERED = {"algo__dynamic_filtering_enable": True}
DEEPSPEED = proof.version("deepspeed")
ACCUMULATES = DEEPSPEED != (0, 17, 6)
USES_LAST_BATCH = VERSION >= (0, 11)
MEND = {"lost-gradient": "fix"}


@WITH_EXECUTORS
def test_fewer_prompts_than_a_batch():
    setting = flag("train.batch_size" if USES_LAST_BATCH else "rollout.batch_size")
    shown = prove(in_one_process(rows(size=3)), "zero-steps", "raise", "has 3 rows", "needs 4", setting)
    assert bool(shown.bare.steps) == USES_LAST_BATCH and not shown.bare.has_moved


@needs(not USES_LAST_BATCH, "loop that drops an incomplete batch")
def test_a_last_batch_that_is_dropped_cannot_hang_two_ranks():
    class Started(Exception):
        pass

    # The arithmetic comes before the ranks load their model, which one process could not do for two.
    no_ranks = {"_initiate_actors": mock.DEFAULT, "async_init_model_from_pretrained": mock.Mock(side_effect=Started)}
    with mock.patch.multiple(launcher.RayActorGroup, **no_ranks):
        run = proof.guarded(in_one_process(rows(size=7), actor__num_gpus_per_node=2, train__batch_size=8))
    assert run.result.is_a(Started) and not run.findings


@long_tail
def test_a_batch_larger_than_the_whole_run():
    shown = prove(in_one_process(rows(), train__batch_size=64), "zero-steps", "raise", "has 8 rows", "needs 16")
    assert len(shown.bare.steps) == 2 and not shown.bare.has_moved


@long_tail
def test_a_micro_batch_larger_than_a_rollout_batch():
    action = in_one_process(rows(), train__batch_size=32, train__micro_batch_size=32)
    assert not prove(action, "zero-steps", "raise", "a batch of 16", "takes 32 rows").bare.has_moved


def test_gradients_may_add_up_across_rollout_batches():
    assert untouched(in_one_process(rows(), train__batch_size=32)).has_moved


@needs(USES_LAST_BATCH, "loop that uses an incomplete batch")
@pytest.mark.parametrize("flags", [{"train__num_episodes": 2}, {"train__batch_size": 4}], ids=str)
def test_few_prompts_that_still_take_a_step(flags):
    assert untouched(in_one_process(rows(size=3), **flags)).has_moved


def test_a_short_last_batch_on_one_rank():
    assert untouched(in_one_process(rows(size=6))).has_moved


def test_a_run_that_only_trains_its_critic():
    flags = {"algo__advantage__estimator": "gae", "critic__freezing_steps": 5}
    assert not untouched(in_one_process(rows(size=4), **flags, **FILTERED)).has_moved


def test_a_filter_that_keeps_too_few():
    data = rows(*["0 all"] * 6)
    shown = prove(in_one_process(data, **FILTERED), "zero-steps", "raise", "kept too few", "between 0 and 1")
    assert not shown.bare.has_moved and len(shown.findings) == 1


@long_tail
@WITH_EXECUTORS
@pytest.mark.parametrize(
    ("label", "size", "phrases"),
    [
        *[("3 all", 8, ["8 groups", "mean scores were 3,", "to the scores' range"])] * USES_LAST_BATCH,
        ("0 all", 48, ["40 groups", "mean scores were 0,", "check the reward function"]),
    ],
)
def test_a_filter_that_keeps_nothing(label, size, phrases):
    run = proof.guarded(in_one_process(every_row(label, size), **FILTERED))
    assert [(each.rule, each.action) for each in run.findings] == [("no-signal", "warn"), ("zero-steps", "raise")]
    assert all(phrase in run.findings[0].message for phrase in phrases), run.findings[0].message


def test_a_filter_that_discards_some():
    assert untouched(in_one_process(rows(*["0 all"] * 4, size=12), **FILTERED)).has_moved


def test_a_micro_batch_that_drops_rows():
    flags = {"train__batch_size": 12, "train__micro_batch_size": 6}
    seen = []
    real = ActorPPOTrainer.training_step

    def training_step(self, experience, *args):
        seen.append(len(experience.sequences))
        return real(self, experience, *args)

    with mock.patch.object(ActorPPOTrainer, "training_step", training_step):
        in_one_process(rows(size=4), **flags)()
    assert sum(seen) == 12
    advice = f"{flag('rollout.batch_size')} to 3 or 6, or {flag('train.micro_batch_size')} to 4"
    prove(in_one_process(rows(size=4), **flags), "batch-stride", "warn", "4 of the 16 rows", advice)
    untouched(in_one_process(rows(size=6), **flags, rollout__batch_size=3))


def test_a_micro_batch_that_deepspeed_refuses():
    shown = prove(in_one_process(rows(), train__micro_batch_size=5), "batch-stride", "raise", "to 4 or 8")
    assert shown.bare.is_a(AssertionError)


LONG_PROMPTS = [row | {"input": row["input"] + LONG * (number in (2, 5))} for number, row in enumerate(rows())]


@pytest.mark.parametrize(
    "flags", [{}, *[pytest.param({"rollout__max_new_tokens": 8}, marks=long_tail)] * HAS_EXECUTORS], ids=str
)
def test_long_prompts_are_named_at_the_start(flags):
    limit = 24 if flags or not HAS_EXECUTORS else 31
    shown = prove(in_one_process(LONG_PROMPTS, **flags), "cut-text", "warn", f"2 of 8 prompts have more than {limit}")
    assert shown.finding.details["rows"] == [2, 5] and len(shown.findings) == 1
    assert ("one token for the answer" in shown.finding.message) == (limit == 31)


@WITH_EXECUTORS
def test_a_prompt_that_just_fits():
    tokens = len(proof.tokenizer()(LONG_PROMPTS[2]["input"])["input_ids"])
    untouched(in_one_process(LONG_PROMPTS, data__max_len=tokens + 8, rollout__max_new_tokens=8))


@long_tail
@WITH_EXECUTORS
def test_an_answer_limit_above_the_total():
    shown = prove(in_one_process(rows(), rollout__max_new_tokens=34), "cut-text", "warn", "loses its first 2 tokens")
    whole = in_one_process(rows())().steps[1]
    prompt_tokens = [each["total_length"] - each["response_length"] for each in (whole, shown.bare.steps[1])]
    assert prompt_tokens[0] - prompt_tokens[1] == 2


@long_tail
@WITH_EXECUTORS
def test_an_agents_long_prompts_show_in_its_batches():
    action = in_one_process(LONG_PROMPTS[:4], rollout__max_new_tokens=8, **AGENT)
    prove(action, "cut-text", "warn", "4 of 16 prompts in a batch were cut to 24", "dataset row 2")
    untouched(in_one_process(rows(), **AGENT))


@long_tail
@WITH_EXECUTORS
def test_prompts_that_the_users_own_dataset_makes_long():
    from openrlhf.datasets import PromptDataset

    real = PromptDataset.__getitem__

    def with_a_preamble(self, row):
        source, prompt, *rest = real(self, row)
        return source, "Think it over. " * 8 * (row == 1) + prompt, *rest

    with mock.patch.object(PromptDataset, "__getitem__", with_a_preamble):
        action = in_one_process(rows(size=4), rollout__max_new_tokens=8)
        prove(action, "cut-text", "warn", "4 of 16 prompts in a batch were cut to 24")


def dynamic(stage, tokens, **flags):
    flags |= {"train__dynamic_batch_enable": True, "train__max_tokens_per_gpu": tokens, "ds__zero_stage": stage}
    return in_one_process(rows(size=4), **flags)


def norms(trained):
    return {name: norm for name, norm in trained.steps[1].items() if name.endswith("grad_norm")}


@needs(ACCUMULATES, "DeepSpeed that survives dynamic batching on ZeRO-1 and ZeRO-2")
@pytest.mark.parametrize("stage", [pytest.param(1, marks=long_tail), 2])
def test_dynamic_batching_keeps_only_the_last_micro_batch(stage):
    # 0.9 weighs micro-batches by their rows, so there a split changes nothing only if all answers have one length.
    flags = {"rollout__max_new_tokens": 3} if proof.version("openrlhf") < (0, 10) else {}
    whole, split = untouched(dynamic(stage, 1000, **flags)), dynamic(stage, 48, **flags)
    shown = prove(split, "lost-gradient", "warn", f"ZeRO-{stage}", flag("train.dynamic_batch_enable"))
    mended = prove(split, "lost-gradient", "fix", rules=MEND).result
    assert distance(mended.weights, whole.weights) < distance(shown.bare.weights, whole.weights) / 5
    if norms(whole):
        assert norms(mended) == pytest.approx(norms(whole), rel=0.01) != norms(shown.bare)


@long_tail
@needs(proof.version("openrlhf") >= (0, 11), "critic that logs the norm of its last step")
def test_the_critics_gradient_is_mended_too():
    engines = []

    def norm(tokens, rules=None):
        proof.guarded(dynamic(2, tokens, algo__advantage__estimator="gae"), rules=rules)
        return float(engines[-1].get_global_grad_norm())

    from openrlhf.utils.deepspeed import DeepspeedStrategy

    real = DeepspeedStrategy.optimizer_step

    def optimizer_step(self, optimizer, model, scheduler, name):
        engines.extend([model] * (name == "critic"))
        real(self, optimizer, model, scheduler, name)

    with mock.patch.object(DeepspeedStrategy, "optimizer_step", optimizer_step):
        assert norm(48, MEND) == pytest.approx(norm(1000), rel=0.01) != norm(48)


def distance(weights, others):
    return sum((weights[name].float() - others[name].float()).abs().sum() for name in weights)


def test_zero_3_adds_up_dynamic_micro_batches():
    assert untouched(dynamic(3, 48)).has_moved


@contextlib.contextmanager
def boundary_is_announced():
    real = ActorPPOTrainer.training_step

    def training_step(self, experience, kl_ctl, step, *rest):
        self.actor.model.set_gradient_accumulation_boundary(bool(self.replay_buffer.dynamic_optimizer_step[step]))
        return real(self, experience, kl_ctl, step, *rest)

    with mock.patch.object(ActorPPOTrainer, "training_step", training_step):
        yield


@needs(ACCUMULATES, "DeepSpeed that accumulates on ZeRO-2")
@pytest.mark.parametrize("stage", [pytest.param(1, marks=long_tail), 2])
def test_a_release_that_mends_it_is_left_alone(stage):
    with boundary_is_announced():
        bare = untouched(dynamic(stage, 48))
        run = proof.guarded(dynamic(stage, 48), rules=MEND)
    assert not run.findings and proof.bits(run.result) == proof.bits(bare)


def test_accumulation_on_zero_2_in_an_offline_command():
    data = [
        {"input": f"Door {number}?", "output": f" {word}"} for number, word in enumerate(["left", "up", "on", "in"])
    ]

    def sft(micro):
        flags = {"train__micro_batch_size": micro, "lr_warmup_ratio": 0, "adam__lr": 1e-2}
        return training("sft", data, data__output_key="output", ds__zero_stage=2, **flags)

    if ACCUMULATES:
        proof.fixed_upstream(sft(1), "lost-gradient for accumulation on ZeRO-2")
        return
    whole = untouched(sft(4))
    shown = prove(sft(1), "lost-gradient", "warn", "DeepSpeed 0.17.6 does not add up the 4 micro-batches")
    mended = prove(sft(1), "lost-gradient", "fix", rules=MEND).result
    assert distance(mended, whole) < distance(shown.bare, whole) / 5
