"""Checks the cut rows that the search for identical pairs finds on its way, against reading every row."""

import random

import pytest

from integrations import proof
from integrations.openrlhf.rig import LONG, is_identical, items, pair, pairs
from rlguard.adapters.openrlhf import _pair_search

FRAGMENTS = [" hill", " a", " a", " .", "ing", " ", "\n", "'s", " 42", "\u4e2d", " e\u0301", "\x04", "<|im_end|>", "! "]


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("name", [proof.SMOL, "distilbert/distilgpt2", "google-t5/t5-small"])
def test_the_search_bounds_every_pair_that_it_keeps(name, side):
    draws, dataset = random.Random(0), pairs([pair()])
    dataset.tokenizer, dataset.extras = proof.tokenizer(name, truncation_side=side), [0] * 200
    dataset.prompts, dataset.chosens, dataset.rejects = (
        ["".join(draws.choices(FRAGMENTS, k=draws.randint(0, most))) for _ in range(200)] for most in (16, 8, 8)
    )
    dataset.max_length = 1000
    lengths = [max(item[0].shape[-1], item[2].shape[-1]) for item in items(dataset)]
    for limit in (4, 9, 16):
        dataset.max_length = limit
        found = _pair_search.identical_rows(dataset)
        assert list(found) == [row for row, item in enumerate(items(dataset)) if is_identical(item)]
        too_long = {row for row, length in enumerate(lengths) if length > limit} - set(found)
        unsure = {row for row, most in enumerate(found.most_tokens) if most > limit}
        assert set(found.too_long) == too_long - unsure


def cut_text(rows, **settings):
    run = proof.guarded(lambda: pairs(rows), **settings)
    return next(each.message for each in run.findings if each.rule == "cut-text")


def test_many_long_identical_pairs_do_not_hide_the_cut_ones():
    rows = [pair(LONG * 2)] * 210 + [pair(chosen=LONG)] * 300
    assert "]: 300 of 510 rows" in cut_text(rows)


@pytest.mark.parametrize("rules", [None, "identical-pair=off"])
def test_rows_that_only_the_tokenizer_can_decide_are_tried_up_to_a_bound(rules):
    rows = [pair(chosen="\u4e2d" * 40)]
    assert "]: 250 of 250 rows" in cut_text(rows * 250, rules=rules)
    assert "]: at least 250 of 251 rows" in cut_text(rows * 251, rules=rules)
