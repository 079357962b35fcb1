"""GRPO with a `rollout_func` or with tools: the tokens that carry loss are those that were sampled."""

from unittest import mock

import pytest
import torch
from transformers import GenerationMixin

from integrations import proof, vocabularies
from integrations.proof import chat, needs, prove, untouched
from integrations.trl import agent, rig
from integrations.trl.rig import PROMPTS, VERSION

pytestmark = needs(VERSION >= (1, 0), "rollout_func that works without vLLM")
CALL = '<tool_call>\n{"name": "gauge", "arguments": {"city": "Oslo"}}\n</tool_call>'


def with_agent(rollout):
    return rig.training("GRPO", PROMPTS, given={"reward_funcs": rig.alternating, "rollout_func": rollout})


def test_a_sound_agent():
    action = with_agent(agent.searching())
    assert untouched(action).moved and "clean" in proof.summary(action)


def test_a_page_under_the_loss():
    page = len(proof.tokenizer().encode(agent.PAGE))
    counts = f"{2 * page} of the {2 * (page + 12)} tokens"
    shown = prove(with_agent(agent.searching("mask")), "unsampled-token", "warn", counts, "after turn 1", "env_mask")
    assert shown.bare.moved and shown.finding.details["source_rows"] and "north" not in shown.finding.message


def test_answers_that_are_encoded_again():
    run = proof.guarded(with_agent(agent.searching("text", tokens=24)))
    assert run.findings and all("in other tokens" in each.message for each in run.findings), run.findings


def test_an_agent_with_a_server_of_its_own_is_named():
    def rollout(prompts, trainer):
        return {"prompt_ids": [[100]] * 2, "completion_ids": [[101], [102]], "logprobs": None}

    untouched(with_agent(rollout))
    assert "not compared with what was sampled" in proof.summary(with_agent(rollout))


def gauge(city: str) -> str:
    """Measure the wind.

    Args:
        city: Where.
    """
    return "north, at twelve knots"


def with_tools(cls=None, template=lambda text: text):
    """A random model calls no tool, so its first answer is put into its mouth, token by token."""
    words = vocabularies.changed("qwen3")
    script = [*words.encode(CALL), words.eos_token_id]

    def steer(ids, scores):
        said = ids[0].tolist()
        at = said[::-1].index(words.convert_tokens_to_ids("<|im_start|>")) - len(words.encode("assistant\n"))
        if "knots" not in words.decode(said) and at < len(script):
            return torch.full_like(scores, -1e9).index_fill(1, torch.tensor([script[at]]), 0.0)
        return scores

    def action():
        rows, given = [{"prompt": chat(f"Wind {number}?")} for number in range(4)], {"processing_class": words}
        given |= {"tools": [gauge], "reward_funcs": rig.alternating}
        limit = {"max_completion_length": len(script) + 60, "max_steps": 1}
        trainer = rig.build("GRPO", rows, given=given, cls=cls, model=lambda: rig.load("CausalLM", words), **limit)
        trainer.chat_template = template(trainer.chat_template or words.chat_template)
        with mock.patch.object(GenerationMixin, "_get_logits_processor", lambda *_, **__: steer):
            run = rig.finish(trainer)
        assert trainer.state.log_history[0]["tools/call_frequency"] == 1
        return run

    return action


TOOLS = needs(rig.TRANSFORMERS >= (5, 13), "parser of tool calls without jmespath")


@TOOLS
def test_trls_own_tool_loop_is_sound():
    assert untouched(with_tools()).moved


@TOOLS
def test_a_subclass_that_loses_the_tool_mask():
    class Forgetful(rig.classes("GRPO")[0]):
        def _generate_and_score_completions(self, inputs):
            return {
                name: each
                for name, each in super()._generate_and_score_completions(inputs).items()
                if name != "tool_mask"
            }

    prove(with_tools(Forgetful), "unsampled-token", "warn", "2 of 2 rollouts", "after turn 1", "tool_mask")


@TOOLS
@pytest.mark.filterwarnings("ignore")
def test_a_template_that_does_not_show_the_tools():
    prove(with_tools(template=lambda text: text.replace("if tools", "if false")), "unused-setting", "warn", "`tools`")
