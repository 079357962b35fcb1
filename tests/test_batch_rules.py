"""The variants of the rules on a Trainer's batches, on plain events."""

import pytest

from rlguard.adapters.transformers import _tools
from rlguard.events import Pairs, Tokens
from rlguard.rules.data import identical_pair
from rlguard.rules.tokens import no_loss_tokens, stop_token

STOP, NEWLINE = 2, 9


def faults(check, *events):
    memory = [check.remembers()] if check.remembers else []
    return [fault for event in events for fault in check.find(event, *memory)]


def batch(*answers, prompt=(5, 6), **fields):
    ids = [[*prompt, *answer] for answer in answers]
    masks = [[False] * len(prompt) + [True] * len(answer) for answer in answers]
    defaults = {"teaches": "answers", "stop_ids": [STOP], "special_tokens": {STOP: "<end>"}}
    return Tokens(ids=ids, loss_mask=masks, **defaults | fields)


def test_answers_of_which_only_the_end_counts():
    ends = batch([STOP], [STOP, NEWLINE]), batch([STOP], last=True, names={"find_answer": "look at it"})
    (fault,) = faults(no_loss_tokens.check_for_more_than_the_end, *ends)
    assert ("first 3 rows" in fault.what, fault.fix) == (True, "look at it")


@pytest.mark.parametrize(
    "events",
    [
        [batch([STOP], [7, STOP], last=True)],
        [batch([7, STOP]), batch([STOP], [STOP], last=True)],
        [batch([STOP], [STOP])],
        [batch([STOP], last=True)],
        [batch([7], [8], last=True)],
        [batch([], [], last=True)],
        [batch([STOP], [STOP], last=True, teaches="rollouts")],
    ],
    ids=["one empty", "one earlier", "more to come", "one row", "labels of one token", "another finding", "rollouts"],
)
def test_short_answers_that_are_sound(events):
    assert not faults(no_loss_tokens.check_for_more_than_the_end, *events)


@pytest.mark.parametrize(
    ("fields", "answers", "cause"),
    [
        ({"limit": 2, "names": {"max_length": "cutoff_len"}}, [[], []], "masked tokens fill cutoff_len=2"),
        ({"limit": 8}, [[], []], "the dataset masks all their labels"),
        ({}, [[], []], "the dataset masks all their labels. No row is longer than their 2 tokens"),
        ({}, [[], [7, STOP]], "the dataset masks all their labels"),
    ],
)
def test_a_limit_is_blamed_for_masked_rows_only_as_far_as_it_shows(fields, answers, cause):
    assert [each.cause for each in faults(no_loss_tokens.check_sample, batch(*answers, **fields))] == [cause]


ENDLESS = [[7] * length for length in range(2, 6)]


@pytest.mark.parametrize(
    ("fields", "answers", "count"),
    [
        ({}, ENDLESS, 1),
        ({"masks_are_known": True}, ENDLESS, 0),
        ({"cut": [True] * 4}, ENDLESS, 0),
        ({"untrained_stop_ids": [STOP]}, [*ENDLESS, [7, STOP]], 0),
    ],
)
def test_pairs_need_a_stop_token_unless_the_framework_has_ended_them(fields, answers, count):
    assert len(faults(stop_token.check, batch(*answers, teaches="preferences", **fields))) == count


def test_only_a_pair_that_is_known_to_be_cut_is_called_that():
    reasons = [identical_pair.cut("limit", 8), identical_pair.cut_or_duplicate("limit"), identical_pair.DUPLICATE]
    found = faults(identical_pair.check_batch, Pairs(count=4, identical=dict(enumerate(reasons))))
    assert [("after truncation" in each.what, each.rows) for each in found] == [(True, [0]), (False, [1]), (False, [2])]


@pytest.mark.parametrize(
    ("module", "name"),
    [
        ("llamafactory.train.sft.trainer", "LLaMA-Factory"),
        ("swift.trainers.mixin", "ms-swift"),
        ("UnslothSFTTrainer", "Unsloth"),
        ("unsloth_zoo.loss_utils", "Unsloth"),
        ("swift_helpers", ""),
        ("my.axolotl", ""),
        ("", ""),
    ],
)
def test_a_users_module_is_not_taken_for_a_tools(module, name):
    assert _tools.owning(module).name == name
