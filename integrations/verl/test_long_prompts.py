"""Prompts over the limit, with verl's length filter off."""

import asyncio
from types import SimpleNamespace

import pytest
from verl.utils.dataset.rl_dataset import RLHFDataset

from integrations import proof
from integrations.proof import Crash, chat, needs, prove, untouched
from integrations.verl import rig
from integrations.verl.rig import VERSION

TOKENISES = VERSION < (0, 7)
LONG = " over the time" * 30


def rows(long=(2, 5), size=8):
    return [{"prompt": chat(f"Door {row}?{LONG * (row in long)}"), "extra_info": {"index": row}} for row in range(size)]


def reading(data, cls=RLHFDataset, **settings):
    def action():
        dataset = rig.dataset(data, cls=cls, **{"filter_overlong_prompts": False} | settings)
        return [dataset[row]["index"] for row in range(len(dataset))]

    return action


def test_they_are_named_at_the_start():
    phrases = "2 of 8 prompts have more than 64 tokens", "rows 2, 5", "data.filter_overlong_prompts=True"
    action = rig.in_a_run(reading(rows()), "data.max_prompt_length=64")
    shown = prove(action, "cut-text", "raise" if TOKENISES else "warn", *phrases)
    assert isinstance(shown.bare, Crash) == TOKENISES
    assert ("cuts off their start" in shown.finding.message) == (VERSION >= (0, 8))


@needs(TOKENISES, "dataset that cuts prompts itself")
@pytest.mark.parametrize(("side", "part"), [("left", "start"), ("right", "end")])
def test_a_dataset_that_cuts_them(side, part):
    prove(reading(rows(), truncation=side), "cut-text", "warn", f"cuts off their {part}")


@needs(TOKENISES, "dataset that dies on a long prompt")
def test_a_run_that_may_end_before_the_row_only_warns():
    for action in (reading(rows()), rig.in_a_run(reading(rows()), "trainer.total_training_steps=1")):
        prove(action, "cut-text", "warn", "the run dies when it reaches one")


def test_a_prompt_that_just_fits_and_one_that_just_does_not():
    tokenizer = proof.tokenizer()
    text = tokenizer.apply_chat_template(rows()[2]["prompt"], tokenize=False, add_generation_prompt=True)
    tokens = len(tokenizer(text, add_special_tokens=False)["input_ids"])
    untouched(reading(rows(), max_prompt_length=tokens))
    prove(reading(rows(), max_prompt_length=tokens - 1, truncation="left"), "cut-text", "warn", "2 of 8")


def test_the_filter_leaves_none():
    assert untouched(reading(rows(), filter_overlong_prompts=True), allow=["dropped-rows"]) == [0, 1, 3, 4, 6, 7]


class Shortening(RLHFDataset):
    def _build_messages(self, example, **_):
        return chat("Door?")


def test_a_dataset_that_makes_its_own_prompts_is_left_alone():
    untouched(reading(rows(), cls=Shortening))


def in_agent_loop(dataset_class, messages):
    from verl.experimental.agent_loop.agent_loop import DictConfigWrap
    from verl.experimental.agent_loop.single_turn_agent_loop import SingleTurnAgentLoop

    config = rig.config("data.max_prompt_length=64")

    async def prompt():
        settings = DictConfigWrap(config), DictConfigWrap(config.data)
        loop = SingleTurnAgentLoop(settings[0], SimpleNamespace(), proof.tokenizer(), None, dataset_class, settings[1])
        return await loop.ct_build_initial_tokens(messages)

    return lambda: asyncio.run(prompt())


@needs(VERSION >= (0, 9), "method of its own for cutting a prompt")
def test_that_datasets_long_prompts_show_in_the_agent_loop():
    shown = prove(in_agent_loop(Shortening, chat(LONG)), "cut-text", "warn", "data.max_prompt_length=64")
    assert len(shown.bare) == 64 and shown.bare[0] != proof.tokenizer().convert_tokens_to_ids("<|im_start|>")
    untouched(in_agent_loop(Shortening, chat("Door?")))
    untouched(in_agent_loop(RLHFDataset, chat(LONG)))  # it was named at the start
