"""GRPO with an inference engine, for which a copy of the model stands in."""

from types import SimpleNamespace
from unittest import mock

import torch

from integrations import proof
from integrations.proof import needs, prove, untouched
from integrations.trl import rig

pytestmark = needs(rig.VERSION >= (1, 20), "VLLMGeneration of this shape")


def sharp():
    """A random model gives all tokens nearly the same probability, whatever its weights."""
    model = rig.load()
    model.model.norm.weight.data *= 40
    return model


def answer(engine, prompt, temperature):
    """As in vLLM by default, the log-probs are from before the temperature."""
    ids, log_probs = [], []
    while len(ids) < 16:
        scores = engine(torch.tensor([prompt + ids])).logits[0, -1].log_softmax(-1)
        ids.append(int(torch.multinomial((scores / temperature).exp(), 1)))
        log_probs.append([float(scores[ids[-1]])])
    return ids, log_probs


def with_engine(sync, steps=3, score=rig.alternating, **settings):
    """`sync(engine, model, step)` brings the engine its weights."""

    def action():
        engine = sharp().requires_grad_(False)

        def generate(prompts, **_):
            answers = [answer(engine, list(prompt), trainer.args.temperature) for prompt in prompts]
            return prompts, *zip(*answers, strict=True), None, None

        server = SimpleNamespace(
            generate=generate, sync_weights=lambda: sync(engine, trainer.model, trainer.state.global_step)
        )
        with mock.patch("trl.trainer.grpo_trainer.VLLMGeneration", lambda **_: server):
            options = {"use_vllm": True, "max_steps": steps, "max_completion_length": 16} | settings
            trainer = rig.build("GRPO", rig.PROMPTS, model=sharp, given={"reward_funcs": score}, **options)
        return rig.finish(trainer)

    return action


def faithful(engine, model, step):
    engine.load_state_dict(model.state_dict())


def scrambling(engine, model, step):
    faithful(engine, model, step)
    if step:
        engine.lm_head.weight.data = engine.lm_head.weight.roll(1, dims=0)


def test_a_faithful_sync():
    action = with_engine(faithful, steps=8)
    assert untouched(action).moved and "the engine matched the trainer" in proof.summary(action)


def test_a_scrambled_sync_is_named_at_step_2_and_not_put_down_to_the_rewards():
    action = with_engine(scrambling, steps=10, score=rig.constant)
    shown = prove(action, "policy-mismatch", "warn", "step 2", "weight sync")
    assert shown.messages == ["policy-mismatch"]
    assert ["weight sync" in each.message for each in shown.findings if each.rule == "no-signal"] == [True]


def test_an_engine_that_never_gets_the_updates():
    prove(with_engine(lambda *_: None, steps=10, learning_rate=2e-3), "policy-mismatch", "warn", "weight sync")


def test_log_probs_from_before_a_high_temperature():
    untouched(
        with_engine(faithful, temperature=1.5, learning_rate=1e-5, vllm_importance_sampling_mode="token_truncate")
    )
