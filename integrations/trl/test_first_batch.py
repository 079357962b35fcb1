"""Only `rlguard check` looks for packed rows that see each other, and shows a rollout with its rewards."""

import sys
from unittest import mock

import pytest

from integrations import checking, proof
from integrations.trl import agent, rig
from integrations.trl.rig import VERSION
from rlguard.core import settings

ROWS = [{"text": f"Repeat {number}: the answer is {number}"} for number in range(4)]
pytestmark = proof.needs(VERSION >= (0, 23), "padding_free of this kind")


def rehearsed(action):
    """The run goes on past its first step here, as only the command ends it."""

    def rehearsal():
        with mock.patch.object(settings, "REHEARSAL_FOLDER", proof.SCRATCH.name):
            return action()

    return rehearsal


def sharp(**config):
    """A random model attends too little for a leak to show in its loss."""
    model = type(rig.load()).from_pretrained(proof.model_folder(), **config)
    model.model.layers[0].self_attn.o_proj.weight.data *= 40
    return model


def build(masked=False, model=sharp, **options):
    trainer = rig.build("SFT", ROWS, model=model, **{"max_steps": 1, "max_length": None} | options)
    if masked:  # with a mask, transformers does not look for the borders in the position ids
        collate = trainer.data_collator
        trainer.data_collator = lambda rows: (batch := collate(rows)) | {"attention_mask": batch["input_ids"] * 0 + 1}
    return trainer


@pytest.mark.parametrize("masked", [False, True])
def test_it_is_reported_exactly_where_the_loss_is_not_that_of_the_rows_apart(masked):
    def action():
        return rig.finish(build(masked, padding_free=True))

    (packed,), (apart,) = action().losses, rig.finish(build()).losses
    # Some releases also divide the loss of separate rows by their first tokens, which are 2 of 28.
    if not any(packed == pytest.approx(apart * factor, abs=1e-4) for factor in (1, 28 / 26)):
        proof.prove(rehearsed(action), "leaky-packing", "warn", "flash_attention_2", "switch off padding_free")
        assert masked or VERSION < (1, 20)
    else:
        proof.untouched(rehearsed(action))
        assert not masked
    assert proof.untouched(action).moved


@proof.needs(VERSION >= (1, 20), "packing that is sound without FlashAttention")
@pytest.mark.parametrize("strategy", ["bfd", "wrapped"])
def test_sound_packing_with_dropout(strategy):
    options = {"packing": True, "packing_strategy": strategy, "max_length": 32}
    proof.untouched(rehearsed(lambda: rig.finish(build(model=lambda: sharp(attention_dropout=0.5), **options))))


@pytest.mark.processes
@pytest.mark.long_tail
def test_the_command():
    done, outcome = checking.command("-c", f"import {__name__} as t; t.build(True, padding_free=True).train()")
    assert (done.returncode, [each["rule"] for each in outcome["findings"]]) == (0, ["leaky-packing"])


def train_an_agent():
    given = {"reward_funcs": [rig.alternating, rig.returning([0.0, 0.0])], "rollout_func": agent.searching()}
    rig.build("GRPO", rig.PROMPTS, given=given).train()


@pytest.mark.processes
@proof.needs(VERSION >= (1, 0), "rollout_func that works without vLLM")
def test_check_shows_a_rollout_turn_by_turn_and_each_functions_scores():
    shown = proof.python(
        "-m", "rlguard", "check", "--", sys.executable, "-c", f"import {__name__} as t; t.train_an_agent()"
    ).stdout
    lines = [" ".join(line.split()) for line in shown.splitlines()]
    assert "A rollout of the first batch, in 2 turns:" in lines, shown
    first = next(at for at, line in enumerate(lines) if line.startswith("turn 1 LOSS 6 |"))
    assert lines[first + 1].startswith("no loss") and lines[first + 1].endswith(agent.PAGE)
    assert lines[first + 2].startswith("turn 2 LOSS 6 |")
    assert {"alternating 0 to 1, mean 0.5", "score always 0", "reward 1, alternating 1, score 0"} <= set(lines), shown
